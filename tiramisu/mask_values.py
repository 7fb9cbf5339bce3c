"""Which pixels of a mask are marked. A mask with two plausible readings is refused."""

import numpy as np
from PIL import Image

# Values within this fraction of the range of black or white count as that color.
_TOLERANCE = 1 / 8
# Between these values of `_measure_extent`, neither part is clearly the background.
_MAX_FOREGROUND_EXTENT = 0.4
_MIN_BACKGROUND_EXTENT = 0.6
# In a drawing, this many colors cover at least half of the pixels.
_DRAWING_COLOR_COUNT = 8
# A soft brush varies the brightness of one color; a photograph varies the channel ratios too.
_MAX_HUE_DEVIATION = 0.03
_MAX_SAMPLE_COUNT = 100_000
# The mean difference, in 8-bit levels, up to which a mask is a re-encoded copy of the image.
_COPY_TOLERANCE = 4


def find_marked_pixels(values: np.ndarray, image: Image.Image | None, keep: bool) -> np.ndarray:
    """Return booleans [height, width].

    Args:
        values: [height, width, channels]; with 2 or 4 channels, the last is alpha.
        image: the masked image, to recognize a mask that is a partly erased copy of it.
        keep: the mask selects what to keep, so an erased part is not selected.

    Raises:
        ValueError: if the mask is ambiguous.
    """
    if values.shape[2] % 2:
        return _threshold_colors(values)
    colors = values[..., :-1]
    alpha = values[..., -1]
    if not alpha.any():
        raise ValueError("the mask is transparent all over")
    is_opaque = alpha >= alpha.max() / 2
    if not is_opaque.all():
        return _interpret_alpha(colors, is_opaque, image, keep)
    if alpha.min() < alpha.max() and (colors == colors[0, 0]).all():
        raise _make_ambiguity_error("it has one color, and no part of it is clearly transparent")
    return _threshold_colors(colors)


def _threshold_colors(colors: np.ndarray) -> np.ndarray:
    brightness = np.maximum.reduce(list(np.moveaxis(colors, 2, 0)))
    if brightness.dtype == bool:
        return brightness
    scale = _infer_full_scale(brightness)
    low = float(brightness.min())
    high = float(brightness.max())
    if low >= scale / 2:
        if np.ptp(colors, axis=(0, 1)).max() > _TOLERANCE * scale:
            raise _make_ambiguity_error("it has marks, but no dark part to keep")
        return brightness >= low
    if low == high:
        return brightness > high
    if high - low < _TOLERANCE * scale and ((brightness != 0) & (brightness != high)).any():
        raise _make_ambiguity_error(f"its values range only from {low:g} to {high:g}")
    is_full_range = low <= scale / 4 and high >= 3 * scale / 4
    threshold = scale / 2 if is_full_range else (low + high) / 2
    _validate_midtones(colors, brightness, low + _TOLERANCE * (high - low), threshold)
    return brightness >= threshold


def _validate_midtones(
    colors: np.ndarray, brightness: np.ndarray, background_limit: float, threshold: float
) -> None:
    """Refuse a photograph, and a flat mark too dark for `threshold`; soft edges pass."""
    is_faint = (brightness > background_limit) & (brightness < threshold)
    if not is_faint.any():
        return
    samples = _sample_pixels(colors, (brightness > background_limit) & (brightness != 0))
    hue_deviation = (samples / samples.max(1, keepdims=True)).std(0).max()
    if hue_deviation > _MAX_HUE_DEVIATION and not _is_drawing(_sample_pixels(colors)):
        raise _make_ambiguity_error("it looks like a photograph")
    levels, counts = np.unique(brightness[is_faint], return_counts=True)
    level = levels[counts.argmax()]
    is_flat = brightness == level
    is_flat = is_flat[2:] & is_flat[1:-1] & is_flat[:-2]
    is_flat = is_flat[:, 2:] & is_flat[:, 1:-1] & is_flat[:, :-2]
    if counts.max() > counts.sum() / 4 and is_flat.any():
        raise _make_ambiguity_error(f"it has a region of value {level:g} beside brighter marks")


def _interpret_alpha(
    colors: np.ndarray, is_opaque: np.ndarray, image: Image.Image | None, keep: bool
) -> np.ndarray:
    """Decide between strokes on a transparent layer and an image with an erased part."""
    samples = _sample_pixels(colors, is_opaque) / _infer_full_scale(colors)
    is_white = samples.min(1) >= 1 - _TOLERANCE
    is_black = samples.max(1) <= _TOLERANCE
    is_solid = np.ptp(samples, axis=0).max() <= _TOLERANCE
    erased_selection = is_opaque if keep else ~is_opaque
    if image is not None and _is_erased_copy(colors, is_opaque, image, is_solid):
        return erased_selection
    transparent_extent = _measure_extent(~is_opaque)
    is_drawing = is_solid or _is_drawing(samples)
    if transparent_extent > _MIN_BACKGROUND_EXTENT:
        if not is_drawing or (is_white.any() and is_black.any()):
            raise _make_ambiguity_error("it is mostly transparent, but the rest is not strokes")
        return is_opaque
    if not is_drawing:
        return erased_selection
    if transparent_extent >= _MAX_FOREGROUND_EXTENT:
        raise _make_ambiguity_error("its opaque and transparent parts could each be the background")
    if is_black.mean() <= 1 / 2:
        return erased_selection
    if not is_solid:
        raise _make_ambiguity_error("it has both marks on black and a transparent part")
    return ~is_opaque


def _is_erased_copy(
    colors: np.ndarray, is_opaque: np.ndarray, image: Image.Image, is_solid: bool
) -> bool:
    if colors.dtype != np.uint8:
        return False
    pixels = np.asarray(image.convert("RGBA"))
    if np.array_equal(pixels[..., 3] >= 128, is_opaque):
        return True
    # Solid strokes can match a flat part of the image by coincidence.
    difference = _sample_pixels(pixels[..., :3], is_opaque) - _sample_pixels(colors, is_opaque)
    return not is_solid and bool(np.abs(difference).mean() <= _COPY_TOLERANCE)


def _measure_extent(region: np.ndarray) -> float:
    """Return the mean of the fractions of the area and of the border that `region` covers."""
    border = np.concatenate([region[0], region[-1], region[:, 0], region[:, -1]])
    return float(region.mean() + border.mean()) / 2


def _sample_pixels(colors: np.ndarray, where: np.ndarray | None = None) -> np.ndarray:
    """Return floats [count, channels], evenly spaced over the pixels in `where`."""
    pixels = colors.reshape(-1, colors.shape[2]) if where is None else colors[where]
    return pixels[:: 1 + len(pixels) // _MAX_SAMPLE_COUNT].astype(float)


def _is_drawing(samples: np.ndarray) -> bool:
    counts = np.sort(np.unique(samples, axis=0, return_counts=True)[1])
    return bool(counts[-_DRAWING_COLOR_COUNT:].sum() >= len(samples) / 2)


def _infer_full_scale(values: np.ndarray) -> int:
    # Resampling a mask of floats can overshoot 1 a little.
    maximum = values.max()
    return 1 if maximum < 2 else 255 if maximum < 512 else 65535


def _make_ambiguity_error(reason: str) -> ValueError:
    return ValueError(f"the mask is ambiguous: {reason}; mark the region in white on opaque black")

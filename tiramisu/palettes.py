"""Images whose colors or transparency are indexed: by a palette, or by a transparent color key."""

import itertools

import numpy as np
from PIL import Image

PALETTE_MODES = "P", "PA"
_PALETTE_SIZE = 256
_OPAQUE = 255
_COLOR_CUBE = [(*rgb, _OPAQUE) for rgb in itertools.product(range(0, 256, 51), repeat=3)]


def get_rgba_palette(image: Image.Image) -> np.ndarray:
    """Return the palette [entries, 4], with any `info["transparency"]` as its alpha."""
    entry_count = len(image.getpalette() or ()) // 3 or _PALETTE_SIZE
    swatch = image.crop((0, 0, entry_count, 1)).convert("P")
    swatch.putdata(range(entry_count))
    return np.array(swatch.convert("RGBA"))[0]


def remove_hidden_colors(image: Image.Image, hole: np.ndarray) -> None:
    """Overwrite, in place, the palette entries that no pixel outside `hole` uses.

    The other entries keep their indices. If no visible color remains, a color cube is inserted.
    """
    palette = get_rgba_palette(image)
    counts = image.histogram(Image.fromarray(~hole))
    is_used = np.array(counts[: len(palette)]) > 0
    if palette[is_used, 3].any():
        palette[~is_used] = palette[is_used][palette[is_used, 3].argmax()]
    else:
        palette = np.resize(palette, (_PALETTE_SIZE, 4))
        is_used = np.array(counts[:_PALETTE_SIZE]) > 0
        palette[~is_used] = np.resize(_COLOR_CUBE, (np.count_nonzero(~is_used), 4))
    image.putpalette(palette[:, :3].tobytes())
    image.info.pop("transparency", None)
    translucent = np.flatnonzero(palette[:, 3] < _OPAQUE)
    if len(translucent) == 1 and palette[translucent[0], 3] == 0:
        image.info["transparency"] = int(translucent[0])  # the only form that GIF can store
    elif len(translucent):
        image.info["transparency"] = palette[:, 3].tobytes()


def quantize_to_palette(patch: Image.Image, image: Image.Image) -> Image.Image:
    """Map an RGB or RGBA `patch` to the palette of `image`: the nearest alpha, then color."""
    palette = get_rgba_palette(image)
    alpha = patch.convert("RGBA").getchannel("A")
    levels = np.unique(palette[:, 3]).astype(int)
    nearest_levels = levels[np.abs(np.arange(256)[:, None] - levels).argmin(1)]
    patch_levels = np.asarray(alpha.point(nearest_levels.tolist()))
    indices = np.zeros_like(patch_levels)
    for level in np.unique(patch_levels):
        entries = np.flatnonzero(palette[:, 3] == level)
        swatch = Image.new("P", (1, 1))
        swatch.putpalette(palette[entries, :3].tobytes())
        nearest = patch.convert("RGB").quantize(palette=swatch, dither=Image.Dither.NONE)
        is_level = patch_levels == level
        indices[is_level] = np.resize(entries, _PALETTE_SIZE)[np.asarray(nearest)[is_level]]
    indexed = Image.fromarray(indices, "P")
    return Image.merge("PA", [indexed, alpha]) if image.mode == "PA" else indexed


def apply_color_key(colors: np.ndarray, is_opaque: np.ndarray, key: np.ndarray) -> np.ndarray:
    """Return `colors` [C, H, W], equal to the transparent `key` [C] exactly where not opaque."""
    key = key.reshape(-1, 1, 1)
    visible = np.where((colors == key).all(0), key ^ 1, colors)
    return np.where(is_opaque, visible, key)

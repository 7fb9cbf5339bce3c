"""Writing images, in a format that is verified to hold them."""

import io
import stat
import struct
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from pc_core.files import write_atomically
from tiramisu.image_files import load_image
from tiramisu.metadata import has_same_colors, strip_metadata
from tiramisu.pictures import WIDE_MODES, Box, Canvas

_LOSSY_FORMATS = "AVIF", "JPEG"
_ENCODER_OPTIONS: dict[str, dict[str, Any]] = {
    "AVIF": {"quality": 95, "subsampling": "4:4:4"},
    "JPEG": {"quality": 95, "subsampling": 0},
    "WEBP": {"lossless": True, "exact": True},
}
_PROBE_SIDE = 256


def validate_format(image: Image.Image, path: Path, factor: int = 1) -> None:
    """Refuse a format that cannot hold a result made from `image`; warn of a lossy codec.

    Args:
        factor: the result's side divided by that of `image`.
    """
    size = min(image.width * factor, _PROBE_SIDE), min(image.height * factor, _PROBE_SIDE)
    canvas = Canvas(image.resize(size, Image.Resampling.NEAREST))
    # A fill adds new colors, so half of the probe is noise.
    box = Box(0, 0, size[0], (size[1] + 1) // 2)
    values = canvas.read(box)
    values[: canvas.colours].uniform_(-1, 1, generator=torch.Generator())
    canvas.write(box, values)
    _encode_verified(canvas.picture, path)
    if (image_format := get_format(path)) in _LOSSY_FORMATS:
        warnings.warn(
            f"{image_format} may change the known pixels; PNG or TIFF keeps them", stacklevel=2
        )


def save_image(image: Image.Image, path: Path, *, verify: bool = True) -> None:
    """Write `image` atomically, through any symlink, keeping an existing file's permissions.

    Raises:
        ValueError: with `verify`, if the file would not decode to `image`.
    """
    content = _encode_verified(image, path) if verify else encode_image(image, path)
    resolved = path.resolve()
    permissions = stat.S_IMODE(resolved.stat().st_mode) if resolved.exists() else None
    write_atomically(resolved, content)
    if permissions is not None:
        resolved.chmod(permissions)


def get_format(path: Path) -> str:
    """Return Pillow's name for the format that the suffix of `path` selects."""
    image_format = Image.registered_extensions().get(path.suffix.lower(), "")
    if image_format not in Image.SAVE or image_format not in Image.OPEN:
        raise ValueError(f"the name {path} must end in an image format, such as .png")
    return image_format


def encode_image(image: Image.Image, path: Path) -> bytes:
    """Return the bytes of `image` in the format of `path`, with only its inherited metadata."""
    image_format = get_format(path)
    image = strip_metadata(image)
    options = dict(_ENCODER_OPTIONS.get(image_format, {}))
    if "dpi" in image.info:
        options["dpi"] = image.info["dpi"]
    # Pillow decodes a compressed YCbCr TIFF as RGB.
    if image_format == "TIFF" and image.mode != "YCbCr":
        options["compression"] = "tiff_adobe_deflate"
    if image_format == "ICO":
        options["sizes"] = [image.size]
    content = io.BytesIO()
    try:
        image.save(content, image_format, **options)
    except (OSError, ValueError, KeyError, RuntimeError, struct.error) as error:
        raise ValueError(
            f"{image_format} cannot hold an image of mode {image.mode} and size "
            f"{image.width}x{image.height}; use {_suggest_suffix(image)}"
        ) from error
    return content.getvalue()


def _encode_verified(image: Image.Image, path: Path) -> bytes:
    content = encode_image(image, path)
    image_format = get_format(path)
    try:
        decoded = load_image(Image.open(io.BytesIO(content)))
        loss = _find_loss(image, decoded, image_format in _LOSSY_FORMATS)
    except (OSError, ValueError):
        loss = "pixels"
    if loss is not None:
        raise ValueError(
            f"{image_format} cannot hold the {loss} of this {image.mode} image; "
            f"use {_suggest_suffix(image)}"
        )
    return content


def _find_loss(image: Image.Image, decoded: Image.Image, is_lossy: bool) -> str | None:
    """Return the name of a property of `image` that `decoded` lacks, or None."""
    if decoded.size != image.size:
        return "size"
    if (image.mode == "CMYK") != (decoded.mode == "CMYK"):
        return "inks"
    if (image.mode in WIDE_MODES) != (decoded.mode in WIDE_MODES):
        return "bit depth"
    if not has_same_colors(image, decoded):
        return "color profile"
    if _has_transparent_pixels(image) != _has_transparent_pixels(decoded):
        return "transparency"
    if is_lossy:
        return None
    is_comparable = image.mode in WIDE_MODES or image.mode == decoded.mode not in ("P", "PA")
    expected, actual = (
        np.asarray(x if is_comparable else x.convert("RGBA")) for x in (image, decoded)
    )
    return None if np.array_equal(expected, actual, equal_nan=image.mode == "F") else "pixels"


def _has_transparent_pixels(image: Image.Image) -> bool:
    if image.mode in WIDE_MODES:
        return image.has_transparency_data
    return image.has_transparency_data and image.convert("RGBA").getchannel("A").getextrema() != (
        255,
        255,
    )


def _suggest_suffix(image: Image.Image) -> str:
    return ".png" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else ".tiff"

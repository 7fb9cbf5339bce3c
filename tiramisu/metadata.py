"""The metadata that a result inherits: what determines its colors and its print size."""

import io
import struct
from numbers import Real
from typing import Any

import numpy as np
from PIL import Image, ImageChops, ImageCms
from PIL.PngImagePlugin import PngInfo

# A PNG text chunk can put a string under any of these keys, so the types are checked too.
_COLOR_KEYS = {
    "icc_profile": bytes,
    "cicp": bytes,
    "srgb": int,
    "gamma": Real,
    "chromaticity": tuple,
}
_INHERITED_KEYS: dict[str, Any] = _COLOR_KEYS | {"dpi": tuple, "transparency": int | bytes | tuple}
_SRGB_CICP = bytes([1, 13, 0, 1])
_SRGB_VALUES: dict[str, float | tuple[float, ...]] = {
    "gamma": 0.45455,
    "chromaticity": (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06),
}
# Profiles of one color space from different vendors differ by this many 8-bit levels.
_PROFILE_TOLERANCE = 2
_PROFILE_SAMPLE_SIZE = 256, 256


class ColorManagedImage(Image.Image):
    """An image whose `save` writes the color metadata in `info`, which Pillow's would drop."""

    def save(self, fp: Any, format: str | None = None, **params: Any) -> None:
        pnginfo = PngInfo()
        # Pillow writes the first chunk of each type, so the caller's take precedence.
        pnginfo.chunks = list((params.pop("pnginfo", None) or pnginfo).chunks)
        for chunk_type, data in _encode_png_chunks(self.info).items():
            pnginfo.add(chunk_type, data)
        if profile := self.info.get("icc_profile"):
            params.setdefault("icc_profile", profile)
        super().save(fp, format, pnginfo=pnginfo, **params)


def strip_metadata(image: Image.Image) -> Image.Image:
    """Return an image that shares the pixels of `image`, with only the inherited metadata.

    EXIF and XMP thumbnails, comments and text chunks can show or describe what was removed.
    """
    image.load()
    info = _select_info(image, _INHERITED_KEYS)
    result = ColorManagedImage() if info.keys() & _COLOR_KEYS else Image.Image()
    vars(result).update(vars(image._new(image.im)), info=info)
    return result


def has_same_colors(image: Image.Image, reference: Image.Image) -> bool:
    """Return whether the pixels of `image` look the same under the metadata of `reference`.

    An image without color metadata counts as sRGB.
    """
    if _get_png_color_space(image) != _get_png_color_space(reference):
        return False
    profiles = [_select_info(x, _COLOR_KEYS).get("icc_profile") or None for x in (image, reference)]
    if profiles[0] == profiles[1]:
        return True
    sample = image.resize(_PROFILE_SAMPLE_SIZE, Image.Resampling.NEAREST)
    try:
        difference = ImageChops.difference(*(_convert_to_srgb(sample, x) for x in profiles))
    except (ImageCms.PyCMSError, OSError):
        return False
    return bool(np.asarray(difference).max() <= _PROFILE_TOLERANCE)


def _select_info(image: Image.Image, types: dict[str, Any]) -> dict[Any, Any]:
    return {
        key: image.info[key] for key, kind in types.items() if isinstance(image.info.get(key), kind)
    }


def _encode_png_chunks(info: dict[Any, Any]) -> dict[bytes, bytes]:
    chunks = {}
    if "cicp" in info:
        chunks[b"cICP"] = info["cicp"]
    if "srgb" in info:
        chunks[b"sRGB"] = bytes([info["srgb"]])
    for chunk_type, key in (b"gAMA", "gamma"), (b"cHRM", "chromaticity"):
        if key in info:
            values = [round(value * 100_000) for value in np.atleast_1d(info[key])]
            chunks[chunk_type] = struct.pack(f">{len(values)}I", *values)
    return chunks


def _get_png_color_space(image: Image.Image) -> dict[str, Any]:
    """Return the PNG chunk values in effect that differ from sRGB, by the PNG precedence rules."""
    info = _select_info(image, _COLOR_KEYS)
    if "cicp" in info:
        return {} if info["cicp"] == _SRGB_CICP else {"cicp": info["cicp"]}
    if "icc_profile" in info or "srgb" in info:
        return {}
    return {
        key: info[key]
        for key, srgb_value in _SRGB_VALUES.items()
        if key in info and not np.allclose(info[key], srgb_value, atol=1e-3)
    }


def _convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile is None:
        return image.convert("RGBA").convert("RGB")
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    mode = {"GRAY": "L", "CMYK": "CMYK"}.get(source.profile.xcolor_space.strip(), "RGB")
    pixels = image if image.mode == mode else image.convert("RGBA").convert(mode)
    transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    return transform.apply(pixels)

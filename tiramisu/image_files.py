"""Loading images, without silently dropping bits, channels or frames."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageFile, ImageMode, ImageOps, PngImagePlugin
from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLEFORMAT

from tiramisu.pictures import MOST_PIXELS

_HEADER_SIZE = 65536
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# Their further frames are previews or layers of the first.
_SINGLE_IMAGE_FORMATS = "MPO", "PSD"
# ITU-T H.273 codes that viewers show as sRGB: BT.709, unspecified, BT.601, and sRGB's own curve.
_SRGB_PRIMARIES = 1, 2, 5, 6
_SRGB_TRANSFERS = 1, 2, 6, 13


def load_image(source: Any, *, exact_depth: bool = True, single_frame: bool = True) -> Image.Image:
    """Return a copy of a PIL image, or read a file, with its EXIF orientation applied.

    Args:
        source: a PIL image or a path.
        exact_depth: refuse a file with more bits or channels than Pillow decodes.
        single_frame: refuse a path to an animation or a multi-page file.

    Raises:
        ValueError: if `source` is unreadable, too large, or refused as above.
    """
    if not isinstance(source, Image.Image | str | Path):
        raise ValueError(f"an image must be a PIL image or a path, not a {type(source).__name__}")
    name = getattr(source, "filename", "") if isinstance(source, Image.Image) else source
    try:
        if isinstance(source, Image.Image):
            return _decode_image(source, exact_depth)
        with Image.open(source) as image:
            frame_count = getattr(image, "n_frames", 1)
            if single_frame and frame_count > 1 and image.format not in _SINGLE_IMAGE_FORMATS:
                raise ValueError(
                    f"{source} has {frame_count} frames, and tiramisu processes one image; "
                    "extract a frame first"
                )
            return _decode_image(image, exact_depth)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {name}: {error}") from error


def _decode_image(image: Image.Image, exact_depth: bool) -> Image.Image:
    if not 0 < image.width * image.height <= MOST_PIXELS:
        raise ValueError(
            f"an image of {image.width}x{image.height} is outside the limits, 1 to "
            f"{MOST_PIXELS:,} pixels"
        )
    cicp = None
    with _open_source_file(image) as file:
        if file is not None:
            header = file.read(_HEADER_SIZE)
            cicp = _read_png_cicp(file) if image.format == "PNG" else _read_avif_cicp(image, header)
    if file is not None and exact_depth:
        _validate_depth(image, header)
    result = ImageOps.exif_transpose(image)
    if cicp is not None:
        result.info["cicp"] = cicp
    return result


@contextmanager
def _open_source_file(image: Image.Image) -> Iterator[IO[bytes] | None]:
    """Yield the file that `image` came from, at offset 0, or None if it is not available."""
    if not isinstance(image, ImageFile.ImageFile):
        yield None
    elif image.filename and Path(str(image.filename)).is_file():
        with open(image.filename, "rb") as file:
            yield file
    elif image.fp is not None and not getattr(image.fp, "closed", False):
        offset = image.fp.tell()
        image.fp.seek(0)
        yield image.fp
        image.fp.seek(offset)
    else:
        yield None


def _validate_depth(image: Any, header: bytes) -> None:
    name = image.filename or "the image"
    mode = ImageMode.getmode(image.mode)
    decoded_depth = 8 * np.dtype(mode.typestr).itemsize
    if (stored_depth := _read_bit_depth(image, header)) > decoded_depth:
        raise ValueError(
            f"{name} has {stored_depth}-bit channels, which Pillow reduces to {decoded_depth}-bit "
            f"{image.mode}; convert it to {decoded_depth} bits first"
        )
    if image.format != "TIFF":
        return
    if len(image.tag_v2.get(BITSPERSAMPLE, ())) > len(mode.bands):
        raise ValueError(
            f"{name} has extra channels, which Pillow drops to read it as {image.mode}; "
            "remove them first"
        )
    # Pillow reinterprets int8 as uint8, and uint32 as int32.
    is_signed = 2 in image.tag_v2.get(SAMPLEFORMAT, ())
    if (is_signed and image.mode == "L" and image.getextrema()[1] > 127) or (
        not is_signed and image.mode == "I" and image.getextrema()[0] < 0
    ):
        raise ValueError(f"{name} has values outside the range of Pillow's mode {image.mode}")


def _read_bit_depth(image: Any, header: bytes) -> int:
    """Return the bits per channel in the file, for formats that can have more than 8; else 8."""
    match image.format:
        case "TIFF":
            return int(max(image.tag_v2.get(BITSPERSAMPLE, (1,))))
        case "PNG" | "ICO" | "ICNS" if (offset := header.find(_PNG_SIGNATURE)) >= 0:
            return header[offset + 24]
        case "SGI":
            return 8 * header[3]
        case "PPM" if image.mode not in ("1", "F"):
            maximum = re.sub(rb"#[^\r\n]*", b"", header).split(maxsplit=4)[3]
            return int(maximum).bit_length()
        case "JPEG2000" if (offset := header.find(b"\xff\x4f\xff\x51")) >= 0:
            return (header[offset + 42] & 0x7F) + 1  # Ssiz of the first component
        case "AVIF" if (offset := header.find(b"av1C")) >= 0:
            flags = header[offset + 6]  # high_bitdepth is 0x40, and twelve_bit 0x20
            return 8 if not flags & 0x40 else 12 if flags & 0x20 else 10
        case "DDS" if getattr(image, "pixel_format", "").startswith("BC6H"):
            return 16
    return 8


def _read_png_cicp(file: IO[bytes]) -> bytes | None:
    """Return the cICP chunk, which Pillow skips."""
    file.seek(len(_PNG_SIGNATURE))
    chunks = PngImagePlugin.ChunkStream(file)
    while True:
        chunk_type, offset, length = chunks.read()
        if chunk_type == b"cICP":
            return file.read(length)
        if chunk_type in (b"IDAT", b"IEND"):
            return None
        file.seek(offset + length + 4)


def _read_avif_cicp(image: Image.Image, header: bytes) -> bytes | None:
    """Return an AVIF's color space as a PNG cICP chunk, unless it is sRGB or an ICC profile."""
    offset = header.find(b"colrnclx")
    if image.format != "AVIF" or offset < 0 or "icc_profile" in image.info:
        return None
    primaries = header[offset + 9]
    transfer = header[offset + 11]
    if primaries in _SRGB_PRIMARIES and transfer in _SRGB_TRANSFERS:
        return None
    return bytes([primaries, transfer, 0, 1])

"""Pictures of any Pillow mode, as tensors in [-1, 1] and back."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageMode
from torch import Tensor
from torch.nn.functional import interpolate

from tiramisu.cmyk import convert_from_cmyk, convert_to_cmyk
from tiramisu.palettes import PALETTE_MODES, apply_color_key, quantize_to_palette

MOST_PIXELS = 80_000_000
WIDE_MODES = "I", "F", "I;16", "I;16B", "I;16L", "I;16N"
_COLOR_KEY_MODES = "L", "RGB", *WIDE_MODES


class Box(NamedTuple):
    """A rectangle in pixels, as in Pillow: `right` and `bottom` are just outside it."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    @property
    def size(self) -> tuple[int, int]:
        return self.right - self.left, self.bottom - self.top

    def within(self, outer: "Box") -> "Box":
        """Return the same rectangle, measured from the corner of `outer`."""
        return Box(*(edge - corner for edge, corner in zip(self, outer[:2] * 2, strict=True)))

    def times(self, factor: int) -> "Box":
        return Box(*(edge * factor for edge in self))


class Canvas:
    """A picture whose parts are read and written as [channels, rows, columns] in [-1, 1].

    There are one or three channels of colour. The channels after them are not shown to the model:
    alpha if the picture has any transparency, or those of `convert_from_cmyk`.

    Args:
        hole: the pixels whose values mean nothing.
    """

    def __init__(self, picture: Image.Image, hole: np.ndarray | None = None) -> None:
        self.picture, mode = picture, picture.mode
        self.colours = 1 if Image.getmodebase(mode) == "L" else 3
        self._mode = ("L" if self.colours == 1 else "RGB") + "A" * picture.has_transparency_data
        if mode == "CMYK":
            self._mode = mode
        key = picture.info.get("transparency") if mode in _COLOR_KEY_MODES else None
        self._color_key = None if key is None else np.array(key)
        self._black, self._white = 0.0, 255.0
        if mode in WIDE_MODES:
            values = np.asarray(picture)
            shown = np.isfinite(values) if hole is None else np.isfinite(values) & ~hole
            least, most = (float(f(values, where=shown, initial=0)) for f in (np.min, np.max))
            whites = [1, 255, 65535] if mode == "F" else [255, 65535]
            self._mode, self._black = mode, least
            self._white = next(white for white in [*whites, most] if white >= most)

    def read(self, box: Box) -> Tensor:
        part = self.picture.crop(box)
        array = np.asarray(part if part.mode == self._mode else part.convert(self._mode))
        if self._color_key is not None and self._mode in WIDE_MODES:
            array = np.dstack([array, np.where(array == self._color_key, self._black, self._white)])
        values = torch.from_numpy(np.atleast_3d(array).transpose(2, 0, 1).astype(np.float32, "C"))
        if self._mode == "CMYK":
            values = convert_from_cmyk(values / 255) * 255
        values.sub_(self._black).mul_(2 / (self._white - self._black)).sub_(1)
        return values.nan_to_num_().clamp_(-1, 1)

    def middle(self, size: tuple[int, int]) -> Tensor:
        """Return the colours of the largest central part with that shape, at that size."""
        width, height = self.picture.size
        zoom = min(width / size[0], height / size[1])
        left, top = int((width - zoom * size[0]) / 2), int((height - zoom * size[1]) / 2)
        return resized(self.read(Box(left, top, width - left, height - top))[: self.colours], size)

    def write(self, box: Box, values: Tensor, where: np.ndarray | None = None) -> None:
        """Replace the pixels in `box`, or those of them that `where` marks."""
        levels = (values.clamp(-1, 1) + 1) * ((self._white - self._black) / 2) + self._black
        mode = self.picture.mode
        if mode == "CMYK":
            levels = convert_to_cmyk(levels / 255) * 255
        array = (levels if mode == "F" else levels.round()).cpu().numpy()
        if self._color_key is not None:
            array = apply_color_key(array[:-1], array[-1] >= self._white / 2, self._color_key)
        if mode in WIDE_MODES:
            content = array.astype(ImageMode.getmode(mode).typestr).tobytes()
            patch = Image.frombytes(mode, array.shape[:0:-1], content)
        else:
            bands = [Image.fromarray(band.astype(np.uint8)) for band in array]
            patch = Image.merge(self._mode if self._color_key is None else mode, bands)
            if mode in PALETTE_MODES:
                patch = quantize_to_palette(patch, self.picture)
            else:
                patch = patch.convert(mode, dither=Image.Dither.NONE)
        self.picture.paste(patch, box, None if where is None else Image.fromarray(where))


def resized(values: Tensor, size: tuple[int, int]) -> Tensor:
    if values.shape[:0:-1] == size:
        return values
    return interpolate(values[None], size[::-1], mode="bicubic", antialias=True)[0]


def with_channels(colours: Tensor, count: int) -> Tensor:
    """Return grey as colour, or colour as grey, if there are not `count` channels already."""
    return colours if len(colours) == count else colours.mean(0).expand(count, -1, -1)


def picture_files(folder: Path) -> list[Path]:
    """Return the pictures in `folder` and below it, in order of name; hidden files are left out."""
    readable = {end for end, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    files = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in readable
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if not files:
        raise ValueError(f"there are no pictures in {folder}")
    return files

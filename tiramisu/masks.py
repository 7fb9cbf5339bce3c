"""A mask as users give it becomes an array of booleans, true where the photo is to be filled."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from tiramisu.image_files import load_image
from tiramisu.mask_values import find_marked_pixels
from tiramisu.pictures import WIDE_MODES, Box

# What each benchmark mask keeps, as fractions of the sides: left, top, right, bottom.
NAMED = {
    "left": (0, 0, 1 / 2, 1),
    "top": (0, 0, 1, 1 / 2),
    "expand1": (3 / 8, 3 / 8, 5 / 8, 5 / 8),
    "expand2": (1 / 4, 1 / 4, 1 / 2, 1 / 2),
    "v-strip": (120 / 256, 72 / 256, 136 / 256, 164 / 256),
    "h-strip": (72 / 256, 120 / 256, 164 / 256, 136 / 256),
}


def read_mask(
    mask: Any, size: tuple[int, int], image: Image.Image | None = None, *, keep: bool = False
) -> np.ndarray:
    """Return booleans [height, width] from a name, a box, a file, a picture or an array.

    Args:
        size: the width and height of the image.
        image: the image itself, to recognize a mask that is a partly erased copy of it.
        keep: the mask selects the region to keep, as in `fuse`, and not the one to fill.

    Raises:
        ValueError: if `mask` is of another type or size, or is ambiguous.
    """
    width, height = size
    if isinstance(mask, str) and mask.lower() in NAMED:
        edges = zip(NAMED[mask.lower()], size * 2, strict=True)
        kept = _inside(Box(*(math.floor(share * side + 0.5) for share, side in edges)), size)
        return kept if keep else ~kept
    if isinstance(mask, tuple) and len(mask) == 4 and all(np.ndim(edge) == 0 for edge in mask):
        box = Box(*map(int, mask))
        if not (0 <= box.left < box.right <= width and 0 <= box.top < box.bottom <= height):
            raise ValueError(
                f"the box {','.join(map(str, box))} is not left,top,right,bottom inside an image "
                f"of {width}x{height}"
            )
        return _inside(box, size)
    if isinstance(mask, str | Path) and not Path(mask).exists():
        raise ValueError(f"the mask {mask} is neither a file nor one of {', '.join(NAMED)}")
    values = _load_values(mask, size)
    if values.shape[:2] != (height, width):
        found = f"{values.shape[1]}x{values.shape[0]}"
        raise ValueError(f"the mask is {found}, but the image is {width}x{height}")
    return find_marked_pixels(values, image, keep)


def _inside(box: Box, size: tuple[int, int]) -> np.ndarray:
    marked = np.zeros(size[::-1], bool)
    marked[box.slices] = True
    return marked


def _load_values(mask: Any, size: tuple[int, int]) -> np.ndarray:
    """Return [height, width, channels]; of 2 or 4 channels, the last is alpha."""
    if isinstance(mask, str | Path | Image.Image):
        return _validate_values(np.atleast_3d(_load_pixels(mask)), size)
    if isinstance(mask, torch.Tensor):
        # NumPy has no bfloat16 or float8.
        mask = (mask.float() if mask.is_floating_point() else mask).numpy(force=True)
    return _validate_values(np.asarray(mask), size)


def _load_pixels(source: str | Path | Image.Image) -> np.ndarray:
    picture = load_image(source, exact_depth=False)
    if picture.mode not in WIDE_MODES:
        picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    pixels = np.asarray(picture)
    if not np.atleast_3d(pixels)[..., :3].any() and not picture.has_transparency_data:
        load_image(source)  # raises if the marks may be in low bits that Pillow dropped
    return pixels


def _validate_values(values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return `values` as [height, width, channels], without leading axes of length 1."""
    shape = values.shape
    while values.ndim > 3 and len(values) == 1:
        values = values[0]
    if values.ndim == 2:
        values = values[..., None]
    elif values.ndim == 3 and len(values) in (1, 3):
        is_channels_last = values.shape[2] <= 4 and values.shape[:2] == size[::-1]
        if not is_channels_last and (values.shape[2] > 4 or values.shape[1:] == size[::-1]):
            values = np.moveaxis(values, 0, 2)
    if values.dtype.kind not in "buif" or values.ndim != 3 or not 1 <= values.shape[2] <= 4:
        raise ValueError(
            "a mask must be a name, a box, a picture or an array [height, width]; this has shape "
            f"{shape} and dtype {values.dtype}"
        )
    if not np.isfinite(values).all():
        raise ValueError("the mask holds values that are not finite")
    return values

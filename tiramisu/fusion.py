"""Regions of several images become one image with a hole between them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from tiramisu.image_files import load_image
from tiramisu.masks import read_mask
from tiramisu.metadata import has_same_colors
from tiramisu.palettes import PALETTE_MODES
from tiramisu.pictures import WIDE_MODES


def collage(images: Sequence[Any], regions: Sequence[Any]) -> tuple[Image.Image, np.ndarray]:
    """Return the regions side by side, and the hole. Where regions overlap, the first one wins."""
    if not all(
        isinstance(x, list | tuple) and len(x) == len(images) > 0 for x in (images, regions)
    ):
        raise ValueError("fusing takes a list of images, and a list with one region for each")
    pictures = _convert_to_common_mode([load_image(image) for image in images])
    joined = pictures[0]
    hole = np.ones(joined.size[::-1], bool)
    for picture, region in zip(pictures, regions, strict=True):
        if picture.size != joined.size:
            raise ValueError(
                f"the images to fuse differ in size: {joined.width}x{joined.height} and "
                f"{picture.width}x{picture.height}"
            )
        kept = read_mask(region, picture.size, picture, keep=True)
        joined.paste(picture, None, Image.fromarray(kept & hole))
        hole &= ~kept
    return joined, hole


def _convert_to_common_mode(pictures: list[Image.Image]) -> list[Image.Image]:
    """Return `pictures` in one mode; the first has color metadata that is valid for them all."""
    modes = {picture.mode for picture in pictures}
    color_keys = {picture.info.get("transparency") for picture in pictures}
    converted = pictures
    if len(modes) > 1 or len(color_keys) > 1 or modes.intersection(PALETTE_MODES):
        if modes.intersection([*WIDE_MODES, "CMYK", "LAB"]):
            raise ValueError(
                "the images to fuse differ in depth, inks or transparent color: "
                f"{', '.join(sorted(modes))}"
            )
        mode = "RGBA" if any(picture.has_transparency_data for picture in pictures) else "RGB"
        converted = [picture.convert(mode) for picture in pictures]
        if Image.getmodebase(pictures[0].mode) == "L":
            converted[0].info.pop("icc_profile", None)  # a gray profile is invalid for RGB
    for number, picture in enumerate(pictures, 1):
        if not has_same_colors(picture, converted[0]):
            raise ValueError(
                f"the images to fuse differ in color profile, at image {number}; "
                "convert them to one color space first"
            )
    return converted

"""The images and masks to fill."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from eval import data
from tiramisu.image_files import load_image
from tiramisu.masks import NAMED, read_mask
from tiramisu.pictures import picture_files
from tiramisu.sheet import preview


class Cases(NamedTuple):
    """`images` [N, 3, H, W] in [-1, 1], their `holes` [N, 1, H, W], and `seeds` [N]."""

    images: Tensor
    holes: Tensor
    seeds: Tensor

    def rows(self, rows: slice) -> "Cases":
        return Cases(*(part[rows] for part in self))


def load_images(folder: Path | None, split: str, size: tuple[int, int], most: int) -> Tensor:
    """Read the picture files in `folder/split` if there is such a folder, and else CIFAR-10."""
    if folder is not None and (folder / split).is_dir():
        pictures = map(partial(load_image, exact_depth=False), picture_files(folder / split)[:most])
    else:
        arrays = data.images("cifar10", split, folder)[:most].permute(0, 2, 3, 1).numpy()
        pictures = map(Image.fromarray, arrays)
    fitted = np.stack([np.asarray(ImageOps.fit(preview(picture), size)) for picture in pictures])
    return torch.from_numpy(fitted).permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def under_each_mask(groups: Tensor, least_seeds: int = 0) -> Cases:
    """Put the images `groups[m]` under the m-th named mask.

    Each mask takes at least `least_seeds` seeds, so a run on fewer images is part of a full one.
    """
    size = groups.shape[-1], groups.shape[-2]
    masks = torch.from_numpy(np.stack([read_mask(name, size) for name in NAMED]))
    holes = masks[:, None].repeat_interleave(groups.shape[1], 0).to(groups.device)
    count = groups.shape[1]
    seeds = torch.arange(len(NAMED))[:, None] * max(count, least_seeds) + torch.arange(count)
    return Cases(groups.flatten(0, 1), holes, seeds.flatten())

"""The public data sets, from a folder or else from the Hugging Face hub."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

_HUB = {"mnist": ("ylecun/mnist", "image"), "cifar10": ("uoft-cs/cifar10", "img")}


def images(name: str, split: str, folder: Path | None) -> Tensor:
    """Return uint8 images [N, C, H, W]."""
    if folder is None:
        from datasets import load_dataset

        source, column = _HUB[name]
        array = np.stack([np.asarray(row[column]) for row in load_dataset(source, split=split)])
    else:
        array = np.load(folder / name / f"{split}.npz")["images"]
    return torch.from_numpy(array).reshape(*array.shape[:3], -1).permute(0, 3, 1, 2).contiguous()


def binary_set(name: str, split: str, folder: Path) -> Tensor:
    """Return rows [N, D] of one of the twenty benchmarks, from NumPy's or the original files."""
    packed = folder / "density" / f"{name}.npz"
    if packed.exists():
        return torch.from_numpy(np.load(packed)[split])
    original = folder / "density" / name / f"{name}.{split}.data"
    rows = np.loadtxt(original, np.uint8, comments=None, delimiter=",", encoding="utf-8-sig")
    return torch.from_numpy(rows)

"""Random draws that leave torch's global generator alone."""

import numpy as np
import torch
from torch import Tensor


def make_generator(seed: int | None, device: torch.device) -> torch.Generator:
    """Return a private generator, seeded by the operating system if `seed` is None."""
    generator = torch.Generator(device)
    if seed is None:
        generator.seed()
    else:
        generator.manual_seed(int(seed) % 2**64)
    return generator


def numpy_generator(seed: int | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else seed % 2**64)


def child_seed(seed: int, index: int) -> int:
    """Return a seed for the `index`-th of several independent streams."""
    return int(np.random.default_rng([seed % 2**64, index]).integers(2**63))


def draw(weights: Tensor, generator: torch.Generator, count: int = 1) -> Tensor:
    """Draw `count` columns from each row of unnormalised `weights` [N, K], with replacement.

    Inverts the cumulative sum: one random number a draw, where `torch.multinomial` spends K.
    """
    if not weights.is_cpu:
        # A parallel sum is not monotone, so inverting it could pick a column of weight zero.
        return torch.multinomial(weights, count, replacement=True, generator=generator)
    cumulative = weights.cumsum(-1)
    uniform = torch.rand(len(weights), count, generator=generator, dtype=weights.dtype)
    # 1 - uniform is in (0, 1], so a column of weight zero is never the first to reach it.
    return torch.searchsorted(cumulative, (1 - uniform) * cumulative[:, -1:])


def draw_each(weights: Tensor, generator: torch.Generator | None) -> Tensor:
    """Draw [..., 1] from each row of `weights`, or take the largest if there is no generator.

    A row of zeros gives any column.
    """
    if generator is None:
        return weights.argmax(-1, keepdim=True)
    rows = weights.flatten(0, -2)
    if not rows.is_cpu:
        rows = rows + (rows.sum(1, keepdim=True) == 0)
    return draw(rows, generator).view(*weights.shape[:-1], 1)

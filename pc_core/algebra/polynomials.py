"""A circuit's value where its leaves are polynomials in one unknown."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pc_core.circuits.leaves.polynomial import convolve
from pc_core.circuits.nodes import Node
from pc_core.circuits.rewriting import bottom_up, weights_of


def expand(root: Node, leaf: Callable[[Node], Tensor], degree: int) -> Tensor:
    """Return the root's coefficients [B, degree + 1], from those [B, K, n] of each leaf.

    Products are plain convolutions. A Fourier transform would lose the small coefficients.
    """

    def product(parts: list[tuple[Tensor, np.ndarray]]) -> Tensor:
        factors = (own[:, torch.from_numpy(units)] for own, units in parts)
        return functools.reduce(lambda a, b: convolve(a, b)[..., : degree + 1], factors)

    def mix(node: Node, inputs: list[Tensor]) -> Tensor:
        length = max(own.shape[2] for own in inputs)
        stacked = torch.cat([pad(own, (0, length - own.shape[2])) for own in inputs], 1)
        return torch.tensor(weights_of(node)) @ stacked

    found = bottom_up(root, leaf, product, mix)[:, 0]
    return pad(found, (0, degree + 1 - found.shape[1]))

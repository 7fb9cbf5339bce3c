"""Layers: nodes of one kind and shape, whose parameters are stacked along a first axis of folds."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pc_core.circuits.nodes import Node, Outer, Product, Sum

type Folds = slice | Tensor
type Counts = dict[str, Tensor]

# What a weight becomes when an optimiser steps it below zero.
_LEAST_WEIGHT = 1e-10
_BLOCK_ENTRIES = 2**18


class Layer(nn.Module):
    """Holds the nodes numbered from `first`, each of `width` units.

    Attributes:
        capturable: whether passes over it never wait for a GPU, so that a CUDA graph can hold them.
    """

    node_type: type[Node]
    signed = False
    capturable = True

    def __init__(self, nodes: list[Node], first: int) -> None:
        super().__init__()
        self.first, self.folds, self.width = first, len(nodes), nodes[0].width

    def arrays(self) -> dict[str, Tensor]:
        """Return the parameters, stacked, in the form that the nodes have them."""
        return {name: own for name, own in self._parameters.items() if own is not None}

    def refresh(self) -> float:
        """Follow a change to the parameters, and return the largest factor that they apply."""
        return 1.0

    def extra_repr(self) -> str:
        return f"folds={self.folds}, width={self.width}"


class Children(NamedTuple):
    """Some of each node's children, [F, n]: folds of the layer `leaf`, or else node numbers."""

    leaf: int | None
    width: int
    nodes: np.ndarray


class InnerLayer(Layer):
    def __init__(self, nodes: list[Node], first: int, inputs: list[Children]) -> None:
        super().__init__(nodes, first)
        self.inputs = inputs


class ProductLayer(InnerLayer):
    """The only layer that reads leaves.

    Attributes:
        in_logs: whether it adds logarithms, because multiplying its inputs could underflow.
        checks_inputs: whether some are products, whose small units may have been lost.
    """

    node_type = Product
    in_logs = False
    checks_inputs = False


class OuterLayer(InnerLayer):
    node_type = Outer


class SumLayer(InnerLayer):
    """Has `weights` [F, width, inputs]."""

    node_type = Sum

    def __init__(
        self, nodes: list[Node], first: int, inputs: list[Children], dtype: torch.dtype
    ) -> None:
        super().__init__(nodes, first, inputs)
        self.weights = nn.Parameter(stacked(nodes, "weights", dtype))
        self.signed = bool(self.weights.amin() < 0)

    def refresh(self) -> float:
        return keep_sign(self.weights, self.signed)

    def new_counts(self) -> Counts:
        return {"weights": torch.zeros_like(self.weights)}

    def prior(self) -> Tensor:
        """Return what each row of weights is smoothed towards: uniform, where it is not zero."""
        if self.weights.amin() > 0:
            return self.weights.new_full((self.folds, 1, 1), 1 / self.weights.shape[2])
        support = (self.weights > 0).to(self.weights.dtype)
        return support / support.sum(2, keepdim=True).clamp(min=1)

    def maximise(self, counts: Counts, prior: Tensor, pseudocount: float) -> None:
        for block in blocks(self.weights):
            normalise(counts["weights"][block], prior[block], pseudocount, 2, self.weights[block])


def stacked(nodes: list[Node], name: str, dtype: torch.dtype) -> Tensor:
    stack = torch.empty(len(nodes), *nodes[0].arrays[name].shape, dtype=dtype)
    np.stack([node.arrays[name] for node in nodes], out=stack.numpy())
    return stack


def keep_sign(weights: Tensor, signed: bool) -> float:
    """Lift weights that an optimiser made negative, unless `signed`; return the largest size."""
    least, most = map(float, weights.aminmax())
    if least < 0 and not signed:
        for block in blocks(weights):
            weights[block].masked_fill_(weights[block] < 0, _LEAST_WEIGHT)
    return max(-least, most)


def blocks(parameter: Tensor) -> list[slice]:
    """Cut the folds into pieces that stay in the processor's cache."""
    size = max(1, _BLOCK_ENTRIES // parameter[0].numel()) if parameter.is_cpu else len(parameter)
    return [slice(start, start + size) for start in range(0, len(parameter), size)]


def normalise(counts: Tensor, prior: Tensor, pseudocount: float, dim: int, out: Tensor) -> None:
    """Write the distributions along `dim` that `counts` and a normalised `prior` give."""
    torch.add(counts, prior, alpha=pseudocount, out=out)
    out.mul_(counts.sum(dim, keepdim=True).add_(pseudocount).reciprocal_())


def log(values: Tensor, signed: bool) -> Tensor:
    """Return logarithms, complex ones if the values may be negative."""
    return (values + 0j).log() if signed else values.log()


def plus(first: Tensor, second: Tensor) -> Tensor:
    """Add logarithms. torch's own sum of complex numbers gives NaN where the second is -inf."""
    angles = [part.imag for part in (first, second) if part.is_complex()]
    if not angles:
        return first + second
    size = first.real + second.real
    return torch.complex(size, sum(angles, torch.zeros_like(size)))

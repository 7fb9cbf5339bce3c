"""The parts that structures share: leaves, sums of products, and a random start."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pc_core.checks import validate_integer
from pc_core.circuits.circuit import Circuit
from pc_core.circuits.evidence import CONTINUOUS
from pc_core.circuits.folding import check_parameters
from pc_core.circuits.layers import SumLayer, blocks
from pc_core.circuits.leaves import LeafLayer, TableLayer
from pc_core.circuits.nodes import (
    Gaussian,
    LowRankGaussian,
    MultivariateGaussian,
    Node,
    Outer,
    Product,
    Sum,
    Table,
)
from pc_core.circuits.precision import rows_need_float64
from pc_core.circuits.statistics import frequencies, mean_and_std
from pc_core.random import make_generator
from pc_core.structures.columns import Data

type Covariance = str | int

_PRODUCTS = {"cp": Product, "tucker": Outer}
# At the start: the share of a sum unit's weight on inputs of its own number, and the factor, as a
# power of two, by which random parameters differ at most.
_OWN_SHARE, _SPREAD = 0.95, 3


def blank(*shape: int) -> np.ndarray:
    """Stand in for parameters that `Builder.finish` will draw, without taking their memory."""
    check_parameters(math.prod(shape))
    return np.broadcast_to(np.float32(1), shape)


def require_positive(**numbers: int) -> None:
    for name, number in numbers.items():
        validate_integer(name, number, 1)


class Builder:
    """Makes nodes of `latents` units.

    Args:
        layer: "cp" multiplies children unit by unit, and "tucker" in every combination.
        covariance: of the continuous variables in one leaf region: "diagonal", "full" or a rank.
    """

    def __init__(
        self, data: Data, latents: int, layer: str = "cp", covariance: Covariance = "diagonal"
    ) -> None:
        require_positive(latents=latents)
        if layer not in _PRODUCTS:
            raise ValueError(f'layer must be "cp" or "tucker", not {layer!r}')
        if covariance not in ("diagonal", "full") and not (
            isinstance(covariance, int) and covariance > 0
        ):
            raise ValueError(f'covariance must be "diagonal", "full" or a rank, not {covariance!r}')
        self.data, self.latents, self.covariance = data, latents, covariance
        self.categories: list[int] = data.categories.tolist()
        self.product = _PRODUCTS[layer]
        check_parameters(latents * sum(self.categories))  # the leaves alone

    def leaf(self, variable: int) -> Node:
        if self.categories[variable] == CONTINUOUS:
            return Gaussian(variable, blank(self.latents), 1.0)
        return Table(variable, blank(self.latents, self.categories[variable]))

    def leaves(self, variables: Sequence[int]) -> Node:
        """Return `latents` distributions over the variables, with no latent variable inside."""
        joint = [v for v in variables if self.categories[v] == CONTINUOUS]
        if self.covariance == "diagonal" or len(joint) < 2:
            factors = [self.leaf(variable) for variable in variables]
        else:
            factors = [self.leaf(v) for v in variables if self.categories[v] != CONTINUOUS]
            mean = blank(self.latents, len(joint))
            if isinstance(self.covariance, int):
                factor = blank(*mean.shape, self.covariance)
                factors.append(LowRankGaussian(joint, mean, factor, mean))
            else:
                arrays = {"mean": mean, "scale": blank(*mean.shape, len(joint))}
                factors.append(
                    MultivariateGaussian.restored(self.latents, (), tuple(joint), arrays)
                )
        return factors[0] if len(factors) == 1 else Product(factors)

    def mix(self, inputs: Sequence[Node], root: bool = False) -> Node:
        width = sum(node.width for node in inputs)
        return Sum(inputs, blank(1 if root else self.latents, width))

    def leaf_region(self, variables: Sequence[int], root: bool) -> Node:
        # A sum between wide products keeps their units within reach of each other.
        leaves = self.leaves(variables)
        return self.mix([leaves], root) if root or len(variables) > 1 else leaves

    def region(self, partitions: Sequence[Sequence[Node]], root: bool) -> Node:
        return self.mix([self.product(parts) for parts in partitions], root)

    @torch.no_grad()
    def finish(self, root: Node, seed: int | None) -> Circuit:
        """Return the circuit with random parameters, on the device and at the scale of the data."""
        values, categories, *_ = self.data
        circuit = circuit_for(root, self.data)
        generator = make_generator(seed, categories.device)
        if values is None:
            values = torch.full((1, len(categories)), torch.nan, device=categories.device)
        usual = frequencies(values, categories).to(next(circuit.parameters()).dtype)
        for layer in circuit.layers:
            if isinstance(layer, SumLayer):
                _start_sums(layer.weights, generator)
            elif isinstance(layer, TableLayer):
                for block in blocks(layer.table):
                    table = _noise(layer.table[block, :-1], generator)
                    table *= usual[layer.variables[block, 0], : layer.categories, None]
                    table /= table.sum(1, keepdim=True)
            elif isinstance(layer, LeafLayer):
                _start_gaussians(layer, values, generator)
        return circuit


def circuit_for(root: Node, data: Data) -> Circuit:
    """Return the circuit on the data's device; in float64 if its continuous columns need it."""
    values, categories, shape, names = data
    double = (
        values is not None
        and (categories == CONTINUOUS).any()
        and (values.dtype == torch.float64 or rows_need_float64(values, categories))
    )
    dtype = torch.float64 if double else torch.float32
    return Circuit(root, shape=shape, dtype=dtype, column_names=names).to(categories.device)


def _noise(out: Tensor, generator: torch.Generator) -> Tensor:
    return out.copy_(out.new_empty(out.shape).uniform_(0, _SPREAD, generator=generator).exp2_())


def _start_sums(weights: Tensor, generator: torch.Generator) -> None:
    for block in blocks(weights):
        own = _noise(weights[block], generator)
        own /= own.sum(2, keepdim=True)
        width, inputs = own.shape[1:]
        if width > 1 and inputs % width == 0:
            # Units that start by favouring their own kind pass information along the whole depth.
            own *= 1 - _OWN_SHARE
            same = own.unflatten(2, (-1, width)).diagonal(dim1=1, dim2=3)
            same += _OWN_SHARE * width / inputs


def _start_gaussians(layer: LeafLayer, values: Tensor, generator: torch.Generator) -> None:
    """Centre unit k of every leaf near the same row, with the spread of the columns."""
    mean, std = (part[layer.variables][:, None] for part in mean_and_std(values))
    parameters = dict(layer.named_parameters())
    order = torch.randperm(len(values), generator=generator, device=values.device)
    rows = values[order[torch.arange(layer.width, device=values.device) % len(values)]]
    centres = rows[:, layer.variables].transpose(0, 1).double()
    noise = torch.empty_like(centres).normal_(generator=generator) * std
    starts = {
        "mean": torch.where(centres.isnan(), mean + noise, centres + noise / 10),
        "log_std": std.log().expand_as(centres),
    }
    for name, parameter in parameters.items():
        if name == "scale":
            parameter.copy_(torch.diag_embed(std))
        elif name == "factor":
            parameter.normal_(0, parameter.shape[-1] ** -0.5, generator=generator)
            parameter.mul_(std[..., None].to(parameter.dtype))
        else:
            parameter.copy_(starts[name].reshape(parameter.shape))

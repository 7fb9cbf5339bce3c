"""Products, powers and logarithms of leaves, where they have a closed form."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pc_core.circuits.leaves.gaussian import LOG_TWO_PI
from pc_core.circuits.leaves.polynomial import Curve, signed_log
from pc_core.circuits.nodes import (
    Gaussian,
    LowRankGaussian,
    MultivariateGaussian,
    Node,
    Polynomial,
    Table,
)

# Gives a node's parameters in float64; it may give others than the node's, or attach a gradient.
type Parameters = Callable[[Node], Mapping[str, Tensor]]

_JOINT = MultivariateGaussian, LowRankGaussian


def own_parameters(node: Node) -> dict[str, Tensor]:
    return {name: torch.from_numpy(np.array(a, np.float64)) for name, a in node.arrays.items()}


class Normal(NamedTuple):
    """Multivariate normal densities, times exp(`log_scale`)."""

    mean: Tensor
    covariance: Tensor
    log_scale: Tensor

    def log_overlap(self, other: "Normal") -> Tensor:
        root = torch.linalg.cholesky(self.covariance + other.covariance)
        gap = torch.linalg.solve_triangular(root, (self.mean - other.mean)[..., None], upper=False)
        logs = (gap[..., 0].square() + LOG_TWO_PI) / 2 + root.diagonal(0, -2, -1).log()
        return self.log_scale + other.log_scale - logs.sum(-1)

    def times(self, other: "Normal") -> "Normal":
        gain = torch.linalg.solve(self.covariance + other.covariance, self.covariance).mT
        mean = self.mean + (gain @ (other.mean - self.mean)[..., None])[..., 0]
        return Normal(mean, gain @ other.covariance, self.log_overlap(other))


def multiplied(a: Node, b: Node, first: np.ndarray, second: np.ndarray) -> Node:
    """Return a leaf whose units are the products of a's `first` and b's `second` units."""
    if isinstance(a, Table) and isinstance(b, Table):
        left, right = (leaf.arrays["values"] for leaf in (a, b))
        values = np.zeros((len(first), max(left.shape[1], right.shape[1])))
        common = min(left.shape[1], right.shape[1])
        own = left[first, :common].astype(float)
        other = right[second, :common]
        values[:, :common] = own * other
        return table(a.variables, values)
    mine, theirs = _continuous(a, b, own_parameters, first, second)
    if isinstance(mine, Curve) and isinstance(theirs, Curve):
        return curve_node(a.variables, mine.times(theirs))
    assert isinstance(mine, Normal)
    assert isinstance(theirs, Normal)
    return _normal_node(a.variables, mine.times(theirs))


def overlaps(a: Node, b: Node) -> np.ndarray:
    """Return which pairs of units have a product that is not zero everywhere."""
    if not (isinstance(a, Table) and isinstance(b, Table)):
        return np.ones((a.width, b.width), bool)
    left, right = (leaf.arrays["values"] != 0 for leaf in (a, b))
    return boolean_product(left[:, : right.shape[1]], right[:, : left.shape[1]].T)


def log_integrals(a: Node, b: Node | None, parameters: Parameters) -> Tensor:
    """Return the complex logarithms [a's units, b's] of the integrals of products; inf if none."""
    if isinstance(a, Table) and (b is None or isinstance(b, Table)):
        left = parameters(a)["values"]
        right = torch.ones_like(left[:1]) if b is None else parameters(b)["values"]
        return signed_log(left[:, : right.shape[1]] @ right[:, : left.shape[1]].T)
    if b is not None:
        grid = np.arange(a.width)[:, None], np.arange(b.width)[None]
        mine, theirs = _continuous(a, b, parameters, *grid)
        if isinstance(mine, Normal) and isinstance(theirs, Normal):
            return mine.log_overlap(theirs) + 0j
        assert isinstance(mine, Curve)
        assert isinstance(theirs, Curve)
        curve = mine.times(theirs)
    elif isinstance(a, Polynomial):
        curve = Curve(*(part[:, None] for part in curve_of(a, parameters)))
    else:
        return _log_scale(a, parameters(a))[:, None] + 0j
    factor, logs = curve.integral()
    return (signed_log(factor) + logs).masked_fill(~curve.integrable, math.inf)


def raised(leaf: Node, exponent: float) -> Node:
    if isinstance(leaf, Table):
        return table(leaf.variables, power_on_support(leaf.arrays["values"], exponent))
    if isinstance(leaf, _JOINT) and exponent > 0:
        mean, covariance, log_scale = _normal_of(leaf, own_parameters)
        volume = (2 * math.pi * covariance).logdet()
        change = (1 - exponent) * volume - mean.shape[1] * math.log(exponent)
        normal = Normal(mean, covariance / exponent, exponent * log_scale + change / 2)
        return _normal_node(leaf.variables, normal)
    centre, one, logarithm = _exponential(leaf, "this power")
    return curve_node(leaf.variables, Curve(centre, one, exponent * logarithm))


def with_logarithm(leaf: Node, weighted: bool) -> Node:
    """Return units S and then S log(leaf), where S is the leaf if `weighted`, else its support."""
    if isinstance(leaf, Table):
        return table(leaf.variables, np.vstack(log_on_support(leaf.arrays["values"], weighted)))
    centre, one, logarithm = _exponential(leaf, "a logarithm")
    coefficients = torch.cat([pad(one, (0, 2)), logarithm])
    exponent = (logarithm * weighted).repeat(2, 1)
    return curve_node(leaf.variables, Curve(centre.repeat(2), coefficients, exponent))


def power_on_support(values: np.ndarray, exponent: float) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore"):
        powers = np.where(values != 0, values.astype(float), 1) ** exponent
    if not np.isfinite(powers).all():
        raise ValueError(f"a weight to the power {exponent:g} is too large for float64")
    return powers * (values != 0)


def log_on_support(values: np.ndarray, weighted: bool) -> tuple[np.ndarray, np.ndarray]:
    support = (values if weighted else values != 0).astype(float)
    return support, support * np.log(np.where(values != 0, values.astype(float), 1))


def boolean_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """NumPy's own product of booleans does not use BLAS."""
    product: np.ndarray = left.astype(np.float32) @ right.astype(np.float32) > 0
    return product


def table(variables: tuple[int, ...], values: np.ndarray) -> Node:
    return Table.restored(len(values), (), variables, {"values": values})


def curve_of(leaf: Node, parameters: Parameters = own_parameters) -> Curve:
    own = parameters(leaf)
    if isinstance(leaf, Polynomial):
        return Curve(own["centre"], own["coefficients"], own["exponent"])
    constant = _log_scale(leaf, own) - own["log_std"] - LOG_TWO_PI / 2
    exponent = torch.stack([constant, 0 * constant, -0.5 * (-2 * own["log_std"]).exp()], 1)
    return Curve(own["mean"], torch.ones_like(exponent[:, :1]), exponent)


def curve_node(variables: tuple[int, ...], curve: Curve) -> Node:
    """Return Gaussians where the curves are those, so that every query works on them."""
    positive = curve.coefficients.shape[1] == 1 and bool((curve.coefficients > 0).all())
    if not (positive and curve.integrable.all()):
        return _leaf(Polynomial, variables, **curve._asdict())
    (bell, variance), (factor, logs) = curve.bell(), curve.integral()
    log_std, log_scale = variance.log() / 2, factor.log() + logs
    return _leaf(Gaussian, variables, mean=bell.centre, log_std=log_std, log_scale=log_scale)


def _leaf(kind: type[Node], variables: tuple[int, ...], **tensors: Tensor) -> Node:
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    return kind.restored(len(next(iter(arrays.values()))), (), variables, arrays)


def _exponential(leaf: Node, operation: str) -> Curve:
    """Return the leaf as exponentials of quadratics."""
    if not isinstance(leaf, Gaussian | Polynomial):
        _refuse(operation, leaf)
    centre, coefficients, exponent = curve_of(leaf)
    if coefficients.shape[1] > 1 or not (coefficients > 0).all():
        _refuse(operation, leaf)
    return Curve(centre, torch.ones_like(coefficients), exponent + pad(coefficients.log(), (0, 2)))


def _continuous(
    a: Node, b: Node, parameters: Parameters, first: np.ndarray, second: np.ndarray
) -> tuple[Curve | Normal, Curve | Normal]:
    if isinstance(a, Gaussian | Polynomial) and isinstance(b, Gaussian | Polynomial):
        curves = (curve_of(a, parameters), first), (curve_of(b, parameters), second)
        mine, theirs = (Curve(*(part[units] for part in curve)) for curve, units in curves)
        return mine, theirs
    if not (isinstance(a, _JOINT) and isinstance(b, _JOINT) and {*a.variables} == {*b.variables}):
        _refuse("a product", a, b)
    mean, covariance, log_scale = _normal_of(b, parameters)
    order = [b.variables.index(variable) for variable in a.variables]
    aligned = mean[:, order], covariance[:, order][:, :, order], log_scale
    own = _normal_of(a, parameters)
    return Normal(*(part[first] for part in own)), Normal(*(part[second] for part in aligned))


def _normal_of(leaf: Node, parameters: Parameters) -> Normal:
    own = parameters(leaf)
    if "scale" in own:
        covariance = own["scale"] @ own["scale"].mT
    else:
        covariance = own["factor"] @ own["factor"].mT + (2 * own["log_std"]).exp().diag_embed()
    return Normal(own["mean"], covariance, _log_scale(leaf, own))


def _normal_node(variables: tuple[int, ...], normal: Normal) -> Node:
    mean, covariance, log_scale = normal
    scale = torch.linalg.cholesky((covariance + covariance.mT) / 2)
    return _leaf(MultivariateGaussian, variables, mean=mean, scale=scale, log_scale=log_scale)


def _log_scale(leaf: Node, own: Mapping[str, Tensor]) -> Tensor:
    return own.get("log_scale", torch.zeros(leaf.width, dtype=torch.float64))


def _refuse(operation: str, *leaves: Node) -> NoReturn:
    names = " and ".join(f"a {type(leaf).__name__} over {list(leaf.variables)}" for leaf in leaves)
    raise ValueError(f"{operation} of {names} has no closed form here")

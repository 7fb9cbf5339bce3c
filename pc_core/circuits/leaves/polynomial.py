"""Leaves that are a polynomial times the exponential of a quadratic.

Products, powers, logarithms and quotients of Gaussians all have this form.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from pc_core.circuits.evidence import Batch
from pc_core.circuits.layers import Folds, log
from pc_core.circuits.leaves.base import LeafLayer
from pc_core.circuits.leaves.gaussian import Seen, observe
from pc_core.circuits.leaves.table import ratio
from pc_core.circuits.nodes import Node, Polynomial


class Divergent(ValueError):
    def __init__(self, variables: object) -> None:
        super().__init__(f"the integral over the continuous variable {variables} is not finite")


class Curve(NamedTuple):
    """Functions P(t) exp(Q(t)) of t = x - `centre`, which keeps a far-off mean precise.

    The last axes of `coefficients` and `exponent` hold P and the quadratic Q, constants first.
    """

    centre: Tensor
    coefficients: Tensor
    exponent: Tensor

    def about(self, centre: Tensor) -> "Curve":
        step = (centre - self.centre)[..., None]
        return Curve(centre, _shifted(self.coefficients, step), _shifted(self.exponent, step))

    def times(self, other: "Curve") -> "Curve":
        mine, theirs = self.exponent[..., 2].abs(), other.exponent[..., 2].abs()
        centre = (
            self.centre + (other.centre - self.centre) * ratio(theirs, mine + theirs)
        ).detach()
        a, b = self.about(centre), other.about(centre)
        return Curve(centre, convolve(a.coefficients, b.coefficients), a.exponent + b.exponent)

    @property
    def integrable(self) -> Tensor:
        return self.exponent[..., 2] < 0

    def bell(self) -> tuple["Curve", Tensor]:
        """Return the curves about their exponents' peaks, and the variances, where `integrable`."""
        variance = -0.5 / self.exponent[..., 2].where(self.integrable, -1)
        return self.about(self.centre + self.exponent[..., 1] * variance), variance

    def integral(self, power: int = 0) -> tuple[Tensor, Tensor]:
        """Return the integral of (x - peak) ** `power` times the curves, as factor * exp(log)."""
        curve, variance = self.bell()
        factor = torch.zeros_like(variance)
        for degree, coefficient in enumerate(curve.coefficients.unbind(-1), power):
            if degree % 2 == 0:
                moment = math.prod(range(1, degree, 2)) * variance ** (degree // 2)
                factor = factor + coefficient * moment
        return factor, curve.exponent[..., 0] + (2 * math.pi * variance).log() / 2


class PolynomialLayer(LeafLayer):
    """Has `centre` [F, K], `coefficients` [F, K, n] and `exponent` [F, K, 3]."""

    node_type = Polynomial
    centre: nn.Parameter
    coefficients: nn.Parameter
    exponent: nn.Parameter

    def _add_parameters(self, nodes: list[Node], dtype: torch.dtype) -> None:
        super()._add_parameters(nodes, dtype)
        self.signed = self.coefficients.shape[2] > 1 or bool(self.coefficients.amin() < 0)

    def observe(self, batch: Batch, dtype: torch.dtype) -> Seen:
        seen = observe(self.variables, batch, torch.float64)
        if seen.variance.any() or (seen.bounds is not None and seen.bounds.isfinite().any()):
            raise ValueError("a polynomial leaf takes exact or missing values, without intervals")
        return seen

    def log_values(self, seen: Seen, folds: Folds) -> Tensor:
        curve, known = self._curve(folds), seen.known[folds] > 0
        divergent = (~known & ~curve.integrable).flatten(1).any(1)
        if divergent.any():
            raise Divergent(int(self.variables[folds][divergent][0]))
        there, (factor, logs) = curve.about(seen.values[folds]), curve.integral()
        factor = there.coefficients[..., 0].where(known, factor)
        return signed_log(factor, self.signed) + there.exponent[..., 0].where(known, logs)

    def moments(
        self, seen: Seen, folds: Folds, flows: Tensor, origin: Tensor
    ) -> tuple[Tensor, Tensor]:
        curve = self._curve(folds)
        peak = curve.bell()[0].centre - origin
        mass, first, second = (curve.integral(power)[0] for power in range(3))
        first, second = ratio(first, mass), ratio(second, mass)
        powers = peak + first, peak**2 + 2 * peak * first + second
        first, second = ((flows * power).sum(2, keepdim=True) for power in powers)
        return first, second

    def require_no_root(self, seen: Seen, folds: Folds) -> None:
        """Raise at a simple root: no flow reaches the unit there, though its slope is not 0."""
        coefficients = self._curve(folds).about(seen.values[folds]).coefficients
        is_root = (coefficients[..., :1] == 0) & (coefficients[..., 1:2] != 0)
        if (is_root & (seen.known[folds, ..., None] > 0)).any():
            raise NotImplementedError(
                "the gradient for a value at a root of a polynomial leaf is not implemented"
            )

    def log_peaks(self, seen: Seen, folds: Folds) -> Tensor:
        raise ValueError("MAP is not available for polynomial leaves")

    def decode(
        self, seen: Seen, folds: Folds, flows: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        raise ValueError("polynomial leaves cannot be sampled")

    def _curve(self, folds: Folds) -> Curve:
        parts = self.centre, self.coefficients, self.exponent
        return Curve(*(part[folds, None].double() for part in parts))


def signed_log(values: Tensor, signed: bool = True) -> Tensor:
    """Return `log`, with a gradient of 0 and not NaN where a value is 0."""
    zero = values == 0
    return log(values.masked_fill(zero, 1), signed).masked_fill(zero, -math.inf)


def convolve(first: Tensor, second: Tensor) -> Tensor:
    """Multiply polynomials, whose coefficients lie along the last axis."""
    short, long = sorted([first, second], key=lambda part: part.shape[-1])
    product = pad(short[..., :1] * long, (0, short.shape[-1] - 1))
    for i in range(1, short.shape[-1]):
        product[..., i : i + long.shape[-1]] += short[..., i, None] * long
    return product


def _shifted(coefficients: Tensor, step: Tensor) -> Tensor:
    """Return P(t + step) by Horner's rule."""
    *rest, shifted = coefficients.split(1, -1)
    shifted = shifted + 0 * step
    for coefficient in reversed(rest):
        shifted = pad(shifted * step, (0, 1)) + torch.cat([coefficient + 0 * step, shifted], -1)
    return shifted

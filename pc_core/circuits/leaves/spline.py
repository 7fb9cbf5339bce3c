"""Normal leaves seen through linear rational splines, computed in float64.

From a knot (x, y) of slope d, a piece rises by d t / (1 + c t) over a step t. The next knot's slope
fixes the bend c, and the tails are straight. This is the family of Dolatabadi et al. (2020), each
of whose bins is two pieces. Arrays are [F, K, B], or [F, K, B, pieces].
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from pc_core.circuits.evidence import Batch
from pc_core.circuits.layers import Folds
from pc_core.circuits.leaves.base import LeafLayer
from pc_core.circuits.leaves.gaussian import LOG_TWO_PI, Interval, Seen, observe
from pc_core.circuits.nodes import SplineGaussian

_QUADRATURE_POINTS = 48
# Moments leave out where the normal density is this many nats below its largest value.
_NEGLIGIBLE = 40


class Pieces(NamedTuple):
    """Each piece's knot, slope and bend, tails included. The first tail ends at its knot."""

    x: Tensor
    y: Tensor
    slope: Tensor
    bend: Tensor

    def holding(self, points: Tensor, knots: Tensor) -> "Pieces":
        points = points.detach().expand(*knots.shape[:2], -1).contiguous()
        index = torch.searchsorted(knots[..., 1:].detach().contiguous(), points)
        return Pieces(*(part.gather(2, index) for part in self))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the splines' values and slopes at finite points."""
        own = self.holding(x, self.x)
        shrink = 1 / (1 + own.bend * (x - own.x))
        return own.y + own.slope * (x - own.x) * shrink, own.slope * shrink**2

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the points and slopes at which these very pieces reach `y`."""
        gap = self.slope - self.bend * (y - self.y)
        return self.x + (y - self.y) / gap, gap**2 / self.slope


class SplineLayer(LeafLayer):
    """Has `log_heights` [F, K, P] of the pieces and `log_slopes` [F, K, P + 1] at the knots.

    Slopes are relative to 1 / exp(`log_std`), and the middle knot is (`mean`, `offset`).
    """

    node_type = SplineGaussian
    mean: nn.Parameter
    log_std: nn.Parameter
    offset: nn.Parameter
    log_heights: nn.Parameter
    log_slopes: nn.Parameter

    def observe(self, batch: Batch, dtype: torch.dtype) -> Seen:
        seen = observe(self.variables, batch, torch.float64)
        if batch.noise is not None and seen.variance.any():
            raise ValueError("noise on a spline leaf has no closed form")
        return seen

    def log_values(self, seen: Seen, folds: Folds) -> Tensor:
        pieces = self._pieces(folds)
        logs = _log_density(*pieces.forward(seen.values[folds].mT)) * seen.known[folds].mT
        if seen.bounds is not None:
            logs = logs + _interval(*_bounds(pieces, seen, folds)).log_mass()
        return logs.mT

    def log_peaks(self, seen: Seen, folds: Folds) -> Tensor:
        return self.log_values(seen, folds).where(
            seen.known[folds] > 0, self._modes(seen, folds)[1].mT
        )

    def moments(
        self, seen: Seen, folds: Folds, flows: Tensor, origin: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The inverse spline is integrated by Gauss-Legendre quadrature on each piece."""
        pieces = self._pieces(folds)
        lower, upper = _bounds(pieces, seen, folds)
        peak = torch.zeros_like(lower).clamp(lower, upper)
        reach = (peak**2 + 2 * _NEGLIGIBLE).sqrt()
        own, low, high = _cut(pieces, lower.maximum(-reach), upper.minimum(reach))
        # Without bounds, rows differ only by their origin, which is usually 0.
        origin = origin if origin.any() else origin[:, :1]
        sums = peak.new_zeros(3, *peak.shape[:2], max(peak.shape[2], origin.shape[1]))
        for point, weight in np.transpose(np.polynomial.legendre.leggauss(_QUADRATURE_POINTS)):
            y = low + (high - low) * (point + 1) / 2
            mass = weight * (high - low) * ((peak[..., None] ** 2 - y**2) / 2).exp()
            x = own.inverse(y)[0] - origin[:, None]
            sums += (
                torch.stack([mass.expand_as(x), mass * x, mass * x**2]).where(high > low, 0).sum(-1)
            )
        first, second = (flows * (sums[1:] / sums[0]).mT).where(flows != 0, 0).sum(3, keepdim=True)
        return first, second

    def decode(
        self, seen: Seen, folds: Folds, flows: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        if generator is None:
            points = self._modes(seen, folds)[0].expand_as(flows.mT)
        else:
            pieces = self._pieces(folds)
            if seen.bounds is None:
                y = torch.empty_like(flows.mT, dtype=torch.float64).normal_(generator=generator)
            else:
                interval = _interval(*_bounds(pieces, seen, folds))
                y = interval.draw(generator) * interval.sign
            points = pieces.holding(y, pieces.y).inverse(y)[0]
        chosen = points.mT.gather(2, flows.argmax(2, keepdim=True))
        return chosen if seen.bounds is None else chosen.clamp(*seen.bounds[folds].unbind(3))

    def _modes(self, seen: Seen, folds: Folds) -> tuple[Tensor, Tensor]:
        """Return the modes and their log-densities, which are concave in y on each piece."""
        pieces = self._pieces(folds)
        own, low, high = _cut(pieces, *_bounds(pieces, seen, folds))
        linear = own.slope + own.bend * own.y
        root = (linear**2 + 8 * own.bend**2).sqrt()
        peak = torch.where(
            linear > 0, -4 * own.bend / (linear + root), (linear - root) / (2 * own.bend)
        ).clamp(low, high)
        x, slope = own.inverse(peak)
        logs, best = _log_density(peak, slope).where(low <= high, -math.inf).max(3)
        return x.gather(3, best[..., None])[..., 0], logs

    def _pieces(self, folds: Folds) -> Pieces:
        slope = (self.log_slopes[folds].double() - self.log_std[folds, :, None]).exp()
        heights, left, right = (
            self.log_heights[folds].double().exp(),
            slope[..., :-1],
            slope[..., 1:],
        )
        widths = heights / (left * right).sqrt()

        def knots(gaps: Tensor, middle: Tensor) -> Tensor:
            places = pad(gaps.cumsum(2), (1, 0))
            return places - places[..., gaps.shape[2] // 2, None] + middle[folds, :, None]

        parts = knots(widths, self.mean), knots(heights, self.offset), slope
        x, y, slope = (torch.cat([part[..., :1], part], 2) for part in parts)
        return Pieces(x, y, slope, pad(((left / right).sqrt() - 1) / widths, (1, 1)))


def _log_density(y: Tensor, slope: Tensor) -> Tensor:
    return slope.log() - 0.5 * (y**2 + LOG_TWO_PI)


def _bounds(pieces: Pieces, seen: Seen, folds: Folds) -> tuple[Tensor, Tensor]:
    """Return the evidence's bounds on y."""
    if seen.bounds is None:
        far = torch.full_like(pieces.x[..., :1], math.inf)
        return -far, far
    lower, upper = (
        pieces.forward(bound.nan_to_num(0, 0, 0))[0].where(bound.isfinite(), bound)
        for bound in seen.bounds[folds].transpose(1, 2).unbind(3)
    )
    return lower, upper


def _interval(lower: Tensor, upper: Tensor) -> Interval:
    return Interval.of(torch.stack([lower, upper], 3), lower.new_zeros(()), lower.new_ones(()))


def _cut(pieces: Pieces, lower: Tensor, upper: Tensor) -> tuple[Pieces, Tensor, Tensor]:
    """Return the pieces with an axis for rows, and each one's range of y inside the bounds."""
    own = Pieces(*(part[:, :, None] for part in pieces))
    low = pad(own.y[..., 1:], (1, 0), value=-math.inf).maximum(lower[..., None])
    return own, low, pad(own.y[..., 1:], (0, 1), value=math.inf).minimum(upper[..., None])

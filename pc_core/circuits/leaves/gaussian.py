"""Normal leaves over one variable."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.special import log_ndtr, ndtri

from pc_core.circuits.evidence import Batch
from pc_core.circuits.layers import Counts, Folds
from pc_core.circuits.leaves.base import CountedLayer, add_at
from pc_core.circuits.nodes import Gaussian

LOG_TWO_PI = math.log(2 * math.pi)
# A unit with less flow than this keeps its parameters.
LEAST_FLOW = 1e-12
# Stands in for an infinite bound, in standard deviations, so that gradients stay finite.
_FAR = 1e9


class Seen(NamedTuple):
    """Each is [F, B, d]. `values` and the noise's `variance` are 0 where `known` is."""

    values: Tensor
    known: Tensor
    variance: Tensor
    bounds: Tensor | None


def observe(variables: Tensor, batch: Batch, dtype: torch.dtype) -> Seen:
    def of_leaves(tensor: Tensor) -> Tensor:
        return tensor.transpose(0, 1)[variables].transpose(1, 2)

    values = of_leaves(batch.values).to(dtype)
    known = ~values.isnan()
    noise = values.new_zeros(()) if batch.noise is None else of_leaves(batch.noise).to(dtype)
    bounds = None if batch.bounds is None else of_leaves(batch.bounds)
    return Seen(values.where(known, 0), known.to(dtype), noise**2 * known, bounds)


class GaussianLayer(CountedLayer):
    """Has `mean` and `log_std` [F, K]."""

    node_type = Gaussian
    capturable = True
    mean: nn.Parameter
    log_std: nn.Parameter

    def observe(self, batch: Batch, dtype: torch.dtype) -> Seen:
        return observe(self.variables, batch, dtype)

    def log_values(self, seen: Seen, folds: Folds) -> Tensor:
        mean, variance = self._parameters_of(folds, seen.values.dtype)
        if seen.values.is_cpu and not seen.variance[folds].any():
            total = variance
        else:
            total = variance + seen.variance[folds]
        squares = (seen.values[folds] - mean).square() / total
        logs = (squares + (total.log() + LOG_TWO_PI)) * (-0.5 * seen.known[folds])
        if seen.bounds is None:
            return logs
        return logs + self._interval(seen, folds).log_mass().to(logs.dtype)

    def log_peaks(self, seen: Seen, folds: Folds) -> Tensor:
        mean, variance = self._parameters_of(folds, seen.values.dtype)
        squares = (seen.values[folds] - mean).square() / (variance + seen.variance[folds])
        squares = squares * seen.known[folds]
        if seen.bounds is not None:
            squares = squares + self._interval(seen, folds).mode().square().to(squares.dtype)
        return -0.5 * (squares + variance.log() + LOG_TWO_PI)

    def moments(
        self, seen: Seen, folds: Folds, flows: Tensor, origin: Tensor
    ) -> tuple[Tensor, Tensor]:
        first, second = self._weighted_powers(seen, folds, flows, origin)
        return first.sum(2, keepdim=True), second.sum(2, keepdim=True)

    def decode(
        self, seen: Seen, folds: Folds, flows: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        units = flows.argmax(2, keepdim=True)
        mean, variance = (part.gather(2, units) for part in self._posterior(seen, folds))
        if seen.bounds is not None:
            interval = Interval.of(seen.bounds[folds], mean, variance)
            standard = interval.mode() if generator is None else interval.draw(generator)
            lower, upper = seen.bounds[folds].unbind(3)
            return (mean + variance.sqrt() * standard * interval.sign).clamp(lower, upper)
        if generator is None:
            return mean
        return mean + variance.sqrt() * torch.empty_like(mean).normal_(generator=generator)

    def new_counts(self) -> Counts:
        names = "mass", "first", "second"
        return {name: torch.zeros_like(self.mean, dtype=torch.float64) for name in names}

    def count(self, seen: Seen, folds: Folds, flows: Tensor, counts: Counts) -> None:
        flows = flows.double()
        origin = self.origin[folds, None]
        if flows.is_cpu and seen.known[folds].all() and not seen.variance[folds].any():
            values = seen.values[folds] - origin
            statistics = (torch.cat([values**0, values, values**2], 2).mT @ flows).unbind(1)
        else:
            powers = self._weighted_powers(seen, folds, flows, origin)
            statistics = tuple(power.sum(1) for power in (flows, *powers))
        for totals, more in zip(counts.values(), statistics, strict=True):
            add_at(totals, folds, more)

    def smooth_counts(self, counts: Counts, variance: Tensor, pseudocount: float) -> Counts:
        second = counts["second"] + pseudocount * variance[..., 0]
        return counts | {"mass": counts["mass"] + pseudocount, "second": second}

    def maximise(self, counts: Counts, prior: Tensor, pseudocount: float) -> None:
        used = counts["mass"] > LEAST_FLOW
        mean = counts["first"] / counts["mass"]
        variance = (counts["second"] / counts["mass"] - mean**2).maximum(prior**2)
        self.mean.copy_((mean + self.origin).where(used, self.mean))
        self.log_std.copy_((variance.log() / 2).where(used, self.log_std))

    def _parameters_of(self, folds: Folds, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self.mean[folds, None].to(dtype), (2 * self.log_std[folds, None].to(dtype)).exp()

    def _posterior(self, seen: Seen, folds: Folds) -> tuple[Tensor, Tensor]:
        """Return each unit's mean and variance given the values, before any bounds."""
        mean, variance = self._parameters_of(folds, torch.float64)
        noise = seen.variance[folds]
        gain = seen.known[folds] * variance / (variance + noise)
        left = torch.where(seen.known[folds] > 0, gain * noise, variance)
        return mean + gain * (seen.values[folds] - mean), left

    def _interval(self, seen: Seen, folds: Folds) -> "Interval":
        assert seen.bounds is not None
        return Interval.of(seen.bounds[folds], *self._posterior(seen, folds))

    def _weighted_powers(
        self, seen: Seen, folds: Folds, flows: Tensor, origin: Tensor
    ) -> tuple[Tensor, Tensor]:
        mean, variance = self._posterior(seen, folds)
        if seen.bounds is not None:
            interval = Interval.of(seen.bounds[folds], mean, variance)
            shift, spread = interval.moments()
            mean, variance = mean + variance.sqrt() * shift * interval.sign, variance * spread
            mean, variance = (part.where(flows != 0, 0) for part in (mean, variance))
        mean = mean - origin
        return flows * mean, flows * (variance + mean**2)


class Interval(NamedTuple):
    """A standard normal between two bounds, mirrored by `sign` to lie where its CDF is precise."""

    low: Tensor
    high: Tensor
    sign: Tensor

    @classmethod
    def of(cls, bounds: Tensor, mean: Tensor, variance: Tensor) -> "Interval":
        std = variance.where(variance > 0, 1).sqrt()
        low, high = (
            torch.where(
                bound.isfinite(), (bound.nan_to_num(0, 0, 0) - mean) / std, bound.sign() * _FAR
            )
            for bound in bounds.unbind(3)
        )
        mirrored = low + high > 0
        return cls(low.where(~mirrored, -high), high.where(~mirrored, -low), 1 - 2 * mirrored.int())

    def log_mass(self) -> Tensor:
        top = log_ndtr(self.high)
        return top + (-(log_ndtr(self.low) - top).expm1()).log()

    def mode(self) -> Tensor:
        return self.high.clamp(max=0)

    def moments(self) -> tuple[Tensor, Tensor]:
        log_mass = self.log_mass()
        at_low, at_high = ((-0.5 * (x**2 + LOG_TWO_PI) - log_mass).exp() for x in self[:2])
        mean = at_low - at_high
        return mean, (1 + self.low * at_low - self.high * at_high - mean**2).clamp(min=0)

    def draw(self, generator: torch.Generator) -> Tensor:
        uniform = torch.empty_like(self.low).uniform_(2**-53, 1, generator=generator)
        log_cdf = torch.logaddexp(log_ndtr(self.low), uniform.log() + self.log_mass())
        # Where the CDF underflows, its logarithm is close to a straight line.
        in_tail = self.high + (log_ndtr(self.high) - log_cdf) / self.high
        return torch.where(log_cdf > -700, ndtri(log_cdf.exp()), in_tail)

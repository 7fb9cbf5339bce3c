"""Normal leaves over several variables, computed in float64.

Rows come in G groups of R, each group with one pattern of missing values and noise, so that it
needs one Cholesky factor. Vectors are [F, K, G, R, d].
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.linalg import cholesky, solve_triangular

from pc_core.circuits.evidence import Batch
from pc_core.circuits.layers import Counts, Folds
from pc_core.circuits.leaves.base import CountedLayer, add_at
from pc_core.circuits.leaves.gaussian import LEAST_FLOW, LOG_TWO_PI, Seen, observe
from pc_core.circuits.nodes import LowRankGaussian, MultivariateGaussian

_BLOCK_ENTRIES = 2**21


class Conditioned(ABC):
    """Normal densities of mean zero, seen through a 0/1 mask `known` and noise [F, 1, G, 1, d].

    Attributes:
        log_det: that of the covariance of what is seen.
    """

    known: Tensor
    noise: Tensor
    log_det: Tensor

    @abstractmethod
    def distance(self, residual: Tensor) -> Tensor:
        """Return the squared Mahalanobis distance of what is seen."""

    @abstractmethod
    def mean(self, residual: Tensor) -> Tensor:
        """Return the posterior mean."""

    @abstractmethod
    def variance(self) -> Tensor:
        """Return the posterior variance of each variable."""

    @abstractmethod
    def prior_draw(self, like: Tensor, generator: torch.Generator) -> Tensor:
        """Return vectors drawn without regard to the evidence."""

    @abstractmethod
    def statistics(self, mean: Tensor, residual: Tensor, flows: Tensor) -> Counts:
        """Return the sufficient statistics [F, K, ...] for densities of that `mean`."""


class Full(Conditioned):
    def __init__(self, scale: Tensor, known: Tensor, noise: Tensor) -> None:
        self.scale, self.known, self.noise = scale, known, noise
        self.covariance = scale @ scale.mT
        diagonal = torch.diag_embed((noise + 1 - known)[..., 0, :])
        self.root = cholesky(self.covariance * (known * known.mT) + diagonal)
        self.log_det = log_det_of(self.root)

    def distance(self, residual: Tensor) -> Tensor:
        return solve_triangular(self.root, residual.mT, upper=False).square().sum(-2)

    def mean(self, residual: Tensor) -> Tensor:
        return torch.cholesky_solve(residual.mT, self.root).mT @ self.covariance

    def _explained(self) -> Tensor:
        return solve_triangular(self.root, self.known.mT * self.covariance, upper=False)

    def variance(self) -> Tensor:
        prior = self.covariance.diagonal(dim1=-2, dim2=-1)[..., None, :]
        return (prior - self._explained().square().sum(-2, keepdim=True)).clamp(min=0)

    def prior_draw(self, like: Tensor, generator: torch.Generator) -> Tensor:
        return normal_like(like, generator) @ self.scale.mT

    def statistics(self, mean: Tensor, residual: Tensor, flows: Tensor) -> Counts:
        explained, mass = self._explained(), flows.sum(3, keepdim=True)
        left = (mass * (self.covariance - explained.mT @ explained)).sum(2)
        points, flows = (mean + self.mean(residual)).flatten(2, 3), flows.flatten(2, 3)
        weighted = points * flows
        second = weighted.mT @ points + left
        return {"mass": flows.sum((2, 3)), "first": weighted.sum(2), "second": second}


class _LowRank(Conditioned):
    """x = factor z + independent noise, for a standard normal z."""

    def __init__(self, factor: Tensor, log_std: Tensor, known: Tensor, noise: Tensor) -> None:
        self.factor, self.known, self.noise = factor, known, noise
        self.diagonal = (2 * log_std).exp()[..., None, :]
        self.precision = known / (self.diagonal + noise)
        self.weighted = factor * self.precision.mT
        identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
        self.root = cholesky(identity + factor.mT @ self.weighted)
        self.log_det = log_det_of(self.root) + (known * (self.diagonal + noise).log()).sum(-1)
        self.gain = self.diagonal * self.precision

    def _latent(self, residual: Tensor) -> Tensor:
        return torch.cholesky_solve((residual @ self.weighted).mT, self.root).mT

    def distance(self, residual: Tensor) -> Tensor:
        latent = self._latent(residual)
        rest = residual - latent @ self.factor.mT
        return (rest.square() * self.precision).sum(-1) + latent.square().sum(-1)

    def mean(self, residual: Tensor) -> Tensor:
        return torch.lerp(self._latent(residual) @ self.factor.mT, residual, self.gain)

    def variance(self) -> Tensor:
        shared = solve_triangular(self.root, self.factor.mT, upper=False).square().sum(-2, True)
        return (1 - self.gain) * (self.diagonal + (1 - self.gain) * shared)

    def prior_draw(self, like: Tensor, generator: torch.Generator) -> Tensor:
        latent = normal_like(
            like[..., :1].expand(*like.shape[:-1], self.factor.shape[-1]), generator
        )
        return latent @ self.factor.mT + self.diagonal.sqrt() * normal_like(like, generator)

    def statistics(self, mean: Tensor, residual: Tensor, flows: Tensor) -> Counts:
        """Those of a regression of x on z and a constant."""
        pad, mass = torch.nn.functional.pad, flows.sum(3, keepdim=True)
        spread = mass * torch.cholesky_inverse(self.root)
        points = mean + self.mean(residual)
        latent = pad(self._latent(residual), (0, 1), value=1.0)
        weighted = (latent * flows).flatten(2, 3)
        cross = pad(((1 - self.gain).mT * self.factor @ spread).sum(2), (0, 1))
        return {
            "latent": weighted.mT @ latent.flatten(2, 3) + pad(spread.sum(2), (0, 1, 0, 1)),
            "cross": points.flatten(2, 3).mT @ weighted + cross,
            "second": (flows * points.square()).sum((2, 3)) + (mass * self.variance()).sum((2, 3)),
        }


class MultivariateLayer(CountedLayer):
    mean: nn.Parameter

    @abstractmethod
    def _condition(self, folds: Folds, known: Tensor, noise: Tensor) -> Conditioned: ...

    def observe(self, batch: Batch, dtype: torch.dtype) -> Seen:
        seen = observe(self.variables, batch, torch.float64)
        if seen.bounds is not None and seen.bounds.isfinite().any():
            raise ValueError("an interval on a multivariate Gaussian leaf has no closed form")
        return seen

    def log_values(self, seen: Seen, folds: Folds) -> Tensor:
        return _joined(
            -0.5 * (given.distance(residual) + given.log_det + LOG_TWO_PI * given.known.sum(-1))
            for _, given, _, residual in self._blocks(seen, folds)
        ).mT

    def log_peaks(self, seen: Seen, folds: Folds) -> Tensor:
        whole = torch.ones_like(seen.known[folds, None, :1, None])
        constant = self._condition(folds, whole, 0 * whole).log_det + LOG_TWO_PI * whole.shape[-1]
        return _joined(
            -0.5 * (given.distance(residual) + constant)
            for _, given, _, residual in self._blocks(seen, folds)
        ).mT

    def moments(
        self, seen: Seen, folds: Folds, flows: Tensor, origin: Tensor
    ) -> tuple[Tensor, Tensor]:
        first, second = [], []
        for rows, given, mean, residual in self._blocks(seen, folds):
            weights = _like(flows[:, rows], residual)
            row_origin = origin[:, None, rows].unflatten(2, residual.shape[2:4])
            points = mean - row_origin + given.mean(residual)
            first.append((weights * points).sum(1, keepdim=True))
            second.append((weights * (points.square() + given.variance())).sum(1, keepdim=True))
        return _joined(iter(first))[:, 0], _joined(iter(second))[:, 0]

    def decode(
        self, seen: Seen, folds: Folds, flows: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        parts = []
        for rows, given, mean, residual in self._blocks(seen, folds):
            if generator is not None:
                # Matheron's rule: correct a prior draw by how far it is from the evidence.
                drawn = given.prior_draw(residual, generator)
                blurred = drawn + given.noise.sqrt() * normal_like(residual, generator)
                mean, residual = mean + drawn, residual - blurred * given.known
            points = mean + given.mean(residual)
            parts.append((_like(flows[:, rows], residual) * points).sum(1, keepdim=True))
        return _joined(iter(parts))[:, 0]

    def count(self, seen: Seen, folds: Folds, flows: Tensor, counts: Counts) -> None:
        for rows, given, mean, residual in self._blocks(seen, folds):
            centred_mean = mean - self.origin[folds, None, None, None]
            statistics = given.statistics(centred_mean, residual, _like(flows[:, rows], residual))
            for name, more in statistics.items():
                add_at(counts[name], folds, more)

    def _blocks(
        self, seen: Seen, folds: Folds
    ) -> Iterator[tuple[slice, Conditioned, Tensor, Tensor]]:
        """Yield some rows, the densities given their pattern, the means, and the residuals."""
        values, known, noise = seen.values[folds], seen.known[folds], seen.variance[folds]
        mean = self.mean[folds, :, None, None].double()
        shared = None
        if bool(((known == known[:, :1]) & (noise == noise[:, :1])).all()):
            shared = self._condition(folds, known[:, None, :1, None], noise[:, None, :1, None])
        per_row = mean.numel() if shared else len(mean) * self._entries_of_a_pattern()
        size = max(1, _BLOCK_ENTRIES // per_row)
        for start in range(0, values.shape[1], size):
            rows = slice(start, start + size)
            if shared:
                given, points = shared, values[:, None, None, rows]
            else:
                given = self._condition(
                    folds, known[:, None, rows, None], noise[:, None, rows, None]
                )
                points = values[:, None, rows, None]
            yield rows, given, mean, (points - mean) * given.known

    def _entries_of_a_pattern(self) -> int:
        return sum(parameter[0].numel() for parameter in self.parameters())

    def _set_means(self, used: Tensor, centred_means: Tensor) -> None:
        """Set the means of the `used` units [F, K] from `centred_means`, relative to `origin`."""
        origins = self.origin[:, None].expand_as(self.mean)[used]
        self.mean[used] = (centred_means + origins).to(self.mean)

    def _zeros(self, *shape: int) -> Tensor:
        return self.mean.new_zeros(self.folds, self.width, *shape, dtype=torch.float64)


class FullGaussianLayer(MultivariateLayer):
    """Has `mean` [F, K, d] and `scale` [F, K, d, d]; the covariance is `scale @ scale.T`."""

    node_type = MultivariateGaussian
    scale: nn.Parameter

    def _condition(self, folds: Folds, known: Tensor, noise: Tensor) -> Conditioned:
        return Full(self.scale[folds, :, None].double(), known, noise)

    def new_counts(self) -> Counts:
        size = self.mean.shape[2]
        return {
            "mass": self._zeros(),
            "first": self._zeros(size),
            "second": self._zeros(size, size),
        }

    def smooth_counts(self, counts: Counts, variance: Tensor, pseudocount: float) -> Counts:
        second = counts["second"] + pseudocount * variance.diag_embed()
        return counts | {"mass": counts["mass"] + pseudocount, "second": second}

    def maximise(self, counts: Counts, prior: Tensor, pseudocount: float) -> None:
        used = counts["mass"] > LEAST_FLOW
        mass = counts["mass"][used, None]
        mean = counts["first"][used] / mass
        covariance = counts["second"][used] / mass[..., None] - mean[..., None] * mean[:, None]
        unit = prior[:, None].expand_as(self.mean)[used][..., None]
        variances, axes = torch.linalg.eigh(covariance / (unit * unit.mT))
        self._set_means(used, mean)
        self.scale[used] = (unit * axes * variances.clamp(min=1).sqrt()[:, None]).to(self.scale)


class LowRankGaussianLayer(MultivariateLayer):
    """Has `mean` and `log_std` [F, K, d], and `factor` [F, K, d, rank]."""

    node_type = LowRankGaussian
    factor: nn.Parameter
    log_std: nn.Parameter

    def _condition(self, folds: Folds, known: Tensor, noise: Tensor) -> Conditioned:
        factor, log_std = (part[folds, :, None].double() for part in (self.factor, self.log_std))
        return _LowRank(factor, log_std, known, noise)

    def new_counts(self) -> Counts:
        size, rank = self.factor.shape[2:]
        latent, cross = self._zeros(rank + 1, rank + 1), self._zeros(size, rank + 1)
        return {"latent": latent, "cross": cross, "second": self._zeros(size)}

    def smooth_counts(self, counts: Counts, variance: Tensor, pseudocount: float) -> Counts:
        latent = counts["latent"].clone()
        latent.diagonal(dim1=-2, dim2=-1).add_(pseudocount)
        return counts | {"latent": latent, "second": counts["second"] + pseudocount * variance}

    def maximise(self, counts: Counts, prior: Tensor, pseudocount: float) -> None:
        used = counts["latent"][..., -1, -1] > LEAST_FLOW
        latent, cross, second = (counts[name][used] for name in ("latent", "cross", "second"))
        solution = torch.linalg.solve(latent, cross, left=False)
        variance = (second - (solution * cross).sum(2)) / latent[:, -1, -1:]
        variance = variance.maximum(prior[:, None].expand_as(self.mean)[used] ** 2)
        self._set_means(used, solution[..., -1])
        self.factor[used] = solution[..., :-1].to(self.factor)
        self.log_std[used] = (variance.log() / 2).to(self.log_std)


def log_det_of(root: Tensor) -> Tensor:
    return 2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True)


def normal_like(like: Tensor, generator: torch.Generator) -> Tensor:
    return like.new_empty(like.shape).normal_(generator=generator)


def _like(flows: Tensor, vectors: Tensor) -> Tensor:
    """Arrange flows [F, B, K] as [F, K, G, R, 1]."""
    return flows.mT.double().reshape(*vectors.shape[:-1], 1)


def _joined(parts: Iterator[Tensor]) -> Tensor:
    """Join blocks [F, K, G, R, ...] into [F, K, B, ...]."""
    return torch.cat([part.flatten(2, 3) for part in parts], 2)

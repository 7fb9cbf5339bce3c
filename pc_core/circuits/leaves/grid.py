"""Normal leaves over a grid, whose units scale one covariance and so share its factorisation."""

import functools
import math

import torch
from torch import Tensor, nn
from torch.linalg import cholesky, solve_triangular

from pc_core.circuits.layers import Counts, Folds
from pc_core.circuits.leaves.base import add_at
from pc_core.circuits.leaves.gaussian import LEAST_FLOW, LOG_TWO_PI, Seen
from pc_core.circuits.leaves.multivariate import (
    Conditioned,
    Full,
    MultivariateLayer,
    log_det_of,
    normal_like,
)
from pc_core.circuits.nodes import GridGaussian

# The gains and the shared covariance depend on each other, so an M-step alternates between them.
_ALTERNATIONS = 3
_LEAST_GAIN = 1e-2


@functools.lru_cache(maxsize=4)
@torch.inference_mode(False)
def cosines(grid: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the orthonormal DCT-II [d, d], lowest frequency first, and each row's place."""
    basis, frequency = torch.ones(1, 1, dtype=torch.float64), torch.zeros(1, dtype=torch.long)
    for side in grid:
        index = torch.arange(side)
        waves = torch.outer(index.double(), index + 0.5).mul(math.pi / side).cos()
        basis = torch.kron(basis, waves / waves.norm(dim=1, keepdim=True))
        # Whole numbers, so that ties fall alike on every machine.
        frequency = (frequency[:, None] + index * (math.prod(grid) // side)).flatten()
    order = frequency.argsort(stable=True)
    return basis[order].to(device), order.to(device)


class _Scaled(Conditioned):
    """Covariances `gain`² `scale` `scale`ᵀ, for `gain` [F, K, 1, 1, 1] and `scale` [F, 1, 1, d, d].

    One change of basis makes both the covariance of what is seen and the noise diagonal.
    """

    def __init__(
        self, layer: "GridLayer", scale: Tensor, gain: Tensor, known: Tensor, noise: Tensor
    ) -> None:
        self.layer, self.scale, self.gain, self.known, self.noise = layer, scale, gain, known, noise
        self.covariance = scale @ scale.mT
        root = cholesky(
            self.covariance * (known * known.mT) + torch.diag_embed(1 - known[..., 0, :])
        )
        identity = torch.eye(root.shape[-1], dtype=root.dtype, device=root.device)
        self.whitener, self.spread = solve_triangular(root, identity, upper=False), gain**2 + noise
        if noise.any():
            added, axes = torch.linalg.eigh((self.whitener * noise) @ self.whitener.mT)
            self.whitener = axes.mT @ self.whitener
            self.spread = gain**2 + added[..., None, :].clamp(min=0)
        unseen = (1 - known).sum(-1) * 2 * gain[..., 0].log()
        self.log_det = log_det_of(root) + self.spread.log().sum(-1) - unseen

    @functools.cached_property
    def _cross(self) -> Tensor:
        return self.whitener @ (self.known.mT * self.covariance)

    def distance(self, residual: Tensor) -> Tensor:
        return (_times(residual, self.whitener.mT).square() / self.spread).sum(-1)

    def mean(self, residual: Tensor) -> Tensor:
        return _times(_times(residual, self.whitener.mT) * self.gain**2 / self.spread, self._cross)

    def variance(self) -> Tensor:
        return self._variance(self.scale, self._cross)

    def _variance(self, scale: Tensor, cross: Tensor) -> Tensor:
        explained = _times(self.gain**4 / self.spread, cross.square())
        return (self.gain**2 * scale.square().sum(-1)[..., None, :] - explained).clamp(min=0)

    def prior_draw(self, like: Tensor, generator: torch.Generator) -> Tensor:
        return self.gain * _times(normal_like(like, generator), self.scale.mT)

    def statistics(self, mean: Tensor, residual: Tensor, flows: Tensor) -> Counts:
        basis, coarse, mass = self.layer.basis, self.layer.coarse, flows.sum(3, keepdim=True)
        points = (mean + self.mean(residual)).flatten(2, 3) @ basis.T
        found = _sums(points, flows.flatten(2, 3), coarse)
        scale, cross = basis @ self.scale, self._cross @ basis.T
        found["squares"] += (mass * self._variance(scale, cross)).sum((2, 3))
        scale, cross = scale[..., :coarse, :], cross[..., :coarse]
        left = self.gain**2 * (scale @ scale.mT) - (cross.mT * self.gain**4 / self.spread) @ cross
        found["second"] += (mass * left).sum(2)
        return found


class GridLayer(MultivariateLayer):
    """Has `mean` [F, K, d], `log_gain` [F, K], `log_std` [F, *grid] and `mixing` [F, c, c].

    The coarse coefficients' correlation is `mixing @ mixing.T`. EM lets the means of the units
    differ in those coefficients alone, since elsewhere the differences would be noise, and its
    pseudocount pulls them together.
    """

    node_type = GridGaussian
    log_gain: nn.Parameter
    log_std: nn.Parameter
    mixing: nn.Parameter

    @property
    def basis(self) -> Tensor:
        return cosines(self.log_std.shape[1:], self.log_std.device)[0]

    @property
    def coarse(self) -> int:
        return self.mixing.shape[1]

    def _spectrum(self, folds: Folds) -> tuple[Tensor, Tensor]:
        """Return a root [F, c, c] of the coarse covariance, and the fine deviations."""
        _, order = cosines(self.log_std.shape[1:], self.log_std.device)
        std = self.log_std[folds].flatten(1)[:, None, order].double().exp()
        return std[..., : self.coarse].mT * self.mixing[folds].double(), std[..., self.coarse :]

    def scale(self, folds: Folds = slice(None)) -> Tensor:
        """Return a root [F, d, d] of the shared covariance, in float64."""
        root, std = self._spectrum(folds)
        waves = self.basis.T
        return torch.cat([waves[:, : self.coarse] @ root, waves[:, self.coarse :] * std], 2)

    def _condition(self, folds: Folds, known: Tensor, noise: Tensor) -> Conditioned:
        scale = self.scale(folds)[:, None, None]
        gain = self.log_gain[folds, :, None, None, None].double().exp()
        if scale.requires_grad and noise.any():
            # Eigenvectors have no gradient where eigenvalues repeat, as they do here.
            return Full(gain * scale, known, noise)
        return _Scaled(self, scale, gain, known, noise)

    def _entries_of_a_pattern(self) -> int:
        return self.basis.numel()

    def log_values(self, seen: Seen, folds: Folds) -> Tensor:
        if not _complete(seen, folds):
            return super().log_values(seen, folds)
        root, std = self._spectrum(folds)

        def whitened(points: Tensor) -> Tensor:
            coarse, fine = (points.double() @ self.basis.T).tensor_split([self.coarse], 2)
            return torch.cat([torch.linalg.solve(root.mT, coarse, left=False), fine / std], 2)

        # The expanded square below loses precision unless both sides are near zero.
        origin = self.mean[folds].detach().double().mean(1, keepdim=True)
        rows = whitened(seen.values[folds] - origin)
        means = whitened(self.mean[folds] - origin)
        distance = rows.square().sum(2, True) - 2 * rows @ means.mT + means.square().sum(2)[:, None]
        log_gain = self.log_gain[folds, None].double()
        shared = root.slogdet().logabsdet[:, None, None] + std.log().sum(2, keepdim=True)
        size = len(self.basis)
        return -0.5 * distance * (-2 * log_gain).exp() - size * (log_gain + LOG_TWO_PI / 2) - shared

    def count(self, seen: Seen, folds: Folds, flows: Tensor, counts: Counts) -> None:
        if not _complete(seen, folds):
            return super().count(seen, folds, flows, counts)
        points = (seen.values[folds] - self.origin[folds, None])[:, None] @ self.basis.T
        for name, more in _sums(points, flows.mT.double()[..., None], self.coarse).items():
            add_at(counts[name], folds, more)

    def new_counts(self) -> Counts:
        size = len(self.basis)
        return {
            "mass": self._zeros(1),
            "first": self._zeros(size),
            "squares": self._zeros(size),
            "second": self._zeros(self.coarse, self.coarse),
        }

    def maximise(self, counts: Counts, prior: Tensor, pseudocount: float) -> None:
        """The common mean and the coarse covariance match moments; the rest is most likely.

        The many fine coefficients decide the gains. Maximum likelihood would weigh rows by those
        gains, and so learn the coarse structure from the smoothest rows alone.
        """
        used, coarse = counts["mass"] > LEAST_FLOW, self.coarse
        mass = counts["mass"].clamp(min=LEAST_FLOW)
        total, least = mass.sum(1, keepdim=True), prior.amin(1)[:, None, None] ** 2
        first = counts["first"]
        centre = first.sum(1, keepdim=True) / total
        own = (first + pseudocount * centre) / (mass + pseudocount)
        own[..., coarse:] = centre[..., coarse:]
        # Sums of squares about `own` are those about zero, less this times `own`.
        excess = 2 * first - mass * own
        fine = (counts["squares"] - excess * own)[..., coarse:]
        outer = excess[..., :coarse, None] * own[..., None, :coarse]
        scatter = counts["second"] - (outer + outer.mT) / 2
        gains = (2 * self.log_gain[..., None].double()).exp()
        for _ in range(_ALTERNATIONS):
            variances = ((fine / gains).sum(1, True) / total).maximum(least)
            sizes, axes = torch.linalg.eigh(scatter.sum(1) / (mass * gains).sum(1, True))
            sizes = sizes[:, None].maximum(least)
            distance = (scatter * ((axes / sizes) @ axes.mT)[:, None]).sum((2, 3))[..., None]
            distance += (fine / variances).sum(2, keepdim=True)
            gains = (
                (distance / (mass * len(self.basis))).clamp(min=_LEAST_GAIN**2).where(used, gains)
            )
        root = axes * sizes.sqrt()
        std = torch.cat([root.norm(dim=2), variances[:, 0].sqrt()], 1)
        _, order = cosines(self.log_std.shape[1:], self.log_std.device)
        live = used.any(1)[:, 0]
        self._set_means(used[..., 0], (own @ self.basis)[used[..., 0]])
        self.log_gain.copy_(gains[..., 0].log() / 2)
        self.mixing[live] = (root / std[:, :coarse, None])[live].to(self.mixing)
        self.log_std.flatten(1)[live] = std[:, order.argsort()][live].log().to(self.log_std)


def _complete(seen: Seen, folds: Folds) -> bool:
    return bool(seen.known[folds].all() and not seen.variance[folds].any())


def _times(vectors: Tensor, matrices: Tensor) -> Tensor:
    """Multiply [F, K, G, R, d] by [F, 1, G, d, d] without a copy of the matrices for each unit."""
    return torch.einsum("fkgri,fgij->fkgrj", vectors, matrices[:, 0])


def _sums(points: Tensor, flows: Tensor, coarse: int) -> Counts:
    """Return the statistics of coefficients [F, K or 1, R, d] under flows [F, K, R, 1]."""
    low = points[..., :coarse]
    return {
        "mass": flows.sum(2),
        "first": torch.einsum("fkr,fkrd->fkd", flows[..., 0], points),
        "squares": torch.einsum("fkr,fkrd->fkd", flows[..., 0], points.square()),
        "second": (low * flows).mT @ low,
    }

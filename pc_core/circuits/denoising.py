"""Exact posterior means of a mixture of grid Gaussians, for one pattern at many levels of noise.

`Circuit.moments` factorises anew at each call. Here the variables that are not known exactly are
conditioned on those that are, and their covariance is diagonalised once. Any noise level and any
unit then cost only a rescaling of its eigenvalues.
"""

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from pc_core.circuits.circuit import Circuit
from pc_core.circuits.layers import ProductLayer, SumLayer
from pc_core.circuits.leaves.grid import GridLayer


class GridMixture:
    """A copy of a circuit `Sum([Product(leaves)])`, whose F `GridGaussian` leaves have one shape.

    Attributes:
        mean: [F, K, d].
        covariance: [F, d, d].
        gains: [F, K, 1], the factor on it for each unit.
    """

    @torch.no_grad()
    def __init__(self, circuit: Circuit) -> None:
        kinds = [(type(layer), layer.folds) for layer in circuit.layers[1:]]
        leaves, root = circuit.layers[0], circuit.layers[-1]
        if not (
            isinstance(leaves, GridLayer)
            and isinstance(root, SumLayer)
            and kinds == [(ProductLayer, 1), (SumLayer, 1)]
            and leaves.variables.flatten().tolist() == list(range(len(circuit.categories)))
            and not root.signed
        ):
            raise ValueError("the circuit is not a mixture of products of grid Gaussians")
        scale = leaves.scale()
        self.mean, self.covariance = leaves.mean.to(torch.float64, copy=True), scale @ scale.mT
        self.gains = (2 * leaves.log_gain[..., None].double()).exp()
        self.log_weights, self.dtype = root.weights[0].double().log(), leaves.mean.dtype
        self.rounded_covariance = self.covariance.to(self.dtype)


class Pattern:
    """The mixture, prepared for evidence of one form. Each leaf sees the same.

    Args:
        noise: [d], each variable's noise as a multiple of the level; 0 where it is known exactly.
        averages: [n, d]; these linear functions of a leaf's variables are known exactly as well.
    """

    @torch.no_grad()
    def __init__(self, mixture: GridMixture, noise: Tensor, averages: Tensor | None = None) -> None:
        self.mixture, self._averages = mixture, averages
        self._exact, self.free = (noise == 0).nonzero()[:, 0], noise.nonzero()[:, 0]
        self.unit = noise[self.free].to(mixture.dtype)
        cross = self._measure(mixture.covariance)
        self._root = torch.linalg.cholesky(self._measure(cross.mT))
        self._explained = solve_triangular(self._root, _columns(cross, self.free), upper=False)
        # Only the solves need float64: any noise swamps the rounding of the rest.
        rounded, explained = mixture.rounded_covariance, self._explained.to(mixture.dtype)
        covariance = _columns(rounded.index_select(1, self.free), self.free)
        covariance.baddbmm_(explained.mT, explained, alpha=-1)
        covariance /= torch.outer(self.unit, self.unit)
        sizes, self.axes = torch.linalg.eigh(covariance)
        self.variances = sizes.clamp(min=0)[:, None] * mixture.gains.to(mixture.dtype)
        self._centres, shifts = self._condition(mixture.mean)
        self.offsets = self.rotated(mixture.mean[..., self.free] - shifts)

    def _measure(self, columns: Tensor) -> Tensor:
        """Return what is known exactly [F, n, N] of `columns` [F, d, N]."""
        exact = columns.contiguous().index_select(1, self._exact)
        if self._averages is None:
            return exact
        return torch.cat([exact, self._averages.to(columns) @ columns], 1)

    def _condition(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the exact part of `points` [F, N, d], whitened, and what it says of the rest."""
        whitened = solve_triangular(self._root, self._measure(points.mT), upper=False).mT
        return whitened, whitened @ self._explained

    def rotated(self, free: Tensor) -> Tensor:
        return (free.to(self.unit) / self.unit) @ self.axes

    @torch.no_grad()
    def given(self, rows: Tensor) -> "Posterior":
        """Condition on rows [N, D] that are right in all that is known exactly."""
        points = rows.unflatten(1, (len(self.axes), -1)).transpose(0, 1)
        whitened, shift = self._condition(points.double())
        gains = self.mixture.gains.mT
        distance = (whitened[:, :, None] - self._centres[:, None]).square().sum(3)
        logs = -0.5 * (distance / gains + whitened.shape[2] * gains.log()).sum(0)
        return Posterior(self, points, shift, (logs + self.mixture.log_weights).log_softmax(1))


class Posterior:
    """The mixture, given what is known exactly of some rows."""

    def __init__(self, pattern: Pattern, points: Tensor, shift: Tensor, logs: Tensor) -> None:
        dtype = pattern.mixture.dtype
        self._pattern, self._points = pattern, points.to(dtype)
        self._shift, self._logs = shift.to(dtype), logs.to(dtype)

    def mean(self) -> Tensor:
        """Return the expected rows [N, D]."""
        return self._rows(self._logs.exp() @ self._pattern.offsets)

    def denoise(
        self, noisy: Tensor, level: float, weights: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the expected rows [N, D] given also their `noisy` copies, and the units' weights.

        `weights` [N, K] take the place of the units' posterior probabilities.
        """
        pattern, offsets = self._pattern, self._pattern.offsets
        points = noisy.unflatten(1, (len(offsets), -1)).transpose(0, 1)
        seen = pattern.rotated(_columns(points, pattern.free) - self._shift)
        precision = (pattern.variances + level**2).reciprocal_()
        pulled = precision * offsets
        if weights is None:
            constants = (pulled * offsets - precision.log()).sum((0, 2))
            distance = (seen.square() @ precision.mT).baddbmm_(seen, pulled.mT, alpha=-2).sum(0)
            weights = (self._logs - (distance + constants) / 2).softmax(1)
            # Denormal weights would stall the products.
            weights.masked_fill_(weights < 1e-20, 0)
        kept = weights @ (pattern.variances * precision)
        return self._rows(seen * kept + level**2 * (weights @ pulled)), weights

    def _rows(self, rotated: Tensor) -> Tensor:
        free = self._shift + (rotated @ self._pattern.axes.mT) * self._pattern.unit
        points = self._points.expand(-1, free.shape[1], -1)
        return points.index_copy(2, self._pattern.free, free).transpose(0, 1).flatten(1)


def _columns(matrices: Tensor, index: Tensor) -> Tensor:
    # On the last axis, `gather` is several times faster than indexing.
    return matrices.gather(2, index.expand(*matrices.shape[:2], -1))

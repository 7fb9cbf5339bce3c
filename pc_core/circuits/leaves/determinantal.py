"""Determinantal point processes as leaves, computed in float64.

With likelihoods a for 0 and b for 1, the evidence has probability det(a + b L) / det(I + L),
where a and b are diagonal: the generating polynomial, made homogeneous.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pc_core.circuits.evidence import Batch
from pc_core.circuits.layers import Folds
from pc_core.circuits.leaves.base import LeafLayer
from pc_core.circuits.nodes import Determinantal, Node

# In a matrix with a unit diagonal, a smaller pivot is rounding, and stands for zero.
_LEAST_PIVOT = 1e-13


class Seen(NamedTuple):
    """The likelihoods [F, B, d] of 1 (`values`) and of 0 (`absent`)."""

    values: Tensor
    absent: Tensor


class DeterminantalLayer(LeafLayer):
    """Has `factor` and `skew` [F, K, d, d]. L = factor factorᵀ + skew - skewᵀ is always valid."""

    node_type = Determinantal
    factor: nn.Parameter
    skew: nn.Parameter

    def _add_parameters(self, nodes: list[Node], dtype: torch.dtype) -> None:
        super()._add_parameters(nodes, dtype)
        self.scratch = 4 * self.skew.numel()

    def kernels(self, folds: Folds = slice(None)) -> Tensor:
        factor, skew = self.factor[folds].double(), self.skew[folds].double()
        return factor @ factor.mT + skew - skew.mT

    def observe(self, batch: Batch, dtype: torch.dtype) -> Seen:
        if batch.soft is not None:
            soft = batch.soft[:, self.variables].transpose(0, 1).double()
            return Seen(soft[..., 1], soft[..., 0])
        codes = batch.values.detach()[:, self.variables].transpose(0, 1).double()
        return Seen(*(((codes == code) | codes.isnan()).double() for code in (1, 0)))

    def log_values(self, seen: Seen, folds: Folds) -> Tensor:
        kernels, present, absent = self.kernels(folds), seen.values[folds], seen.absent[folds]
        # Items known to be absent only scale the determinant, so sparse rows need small ones.
        size = max(1, int((present > 0).sum(2).max()))
        order = (present == 0).byte().argsort(dim=2, stable=True)
        kept, rest = order[..., :size], order[..., size:]
        entries = (kept[..., None] * order.shape[2] + kept[..., None, :]).flatten(1)
        minors = kernels.flatten(2).gather(2, entries[:, None].expand(-1, self.width, -1))
        minors = minors.unflatten(2, (-1, size, size))
        weighted = _weighted(minors, present.gather(2, kept), absent.gather(2, kept))
        identity = torch.eye(order.shape[2], dtype=kernels.dtype, device=kernels.device)
        logs = _log_det(weighted) - _log_det(kernels + identity)[..., None]
        return logs.mT + absent.gather(2, rest).log().sum(2, keepdim=True)

    def posterior(self, seen: Seen, folds: Folds, flows: Tensor) -> Tensor:
        """Return the flow [F, B, d, 2] into each variable's 0 and 1."""
        kernels = _marginal_kernels(self.kernels(folds)[:, :, None], seen, folds)
        chances = kernels.diagonal(0, 3, 4).nan_to_num(0, 0, 0).clamp(0, 1)
        return torch.einsum(
            "fbk,fkbdc->fbdc", flows.double(), torch.stack([1 - chances, chances], 4)
        )

    def moments(
        self, seen: Seen, folds: Folds, flows: Tensor, origin: Tensor
    ) -> tuple[Tensor, Tensor]:
        mean = self.posterior(seen, folds, flows)[..., 1]
        return mean, mean

    def log_peaks(self, seen: Seen, folds: Folds) -> Tensor:
        raise ValueError("MAP is not tractable for a determinantal point process")

    def decode(
        self, seen: Seen, folds: Folds, flows: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        """Each item in turn is drawn and eliminated (Poulson, 2020)."""
        chosen = torch.einsum("fbk,fkij->fbij", flows.double(), self.kernels(folds))
        kernel = _marginal_kernels(chosen[:, None], seen, folds)[:, 0]
        uniform = torch.empty_like(kernel[..., 0]).uniform_(
            _LEAST_PIVOT, 1 - _LEAST_PIVOT, generator=generator
        )
        drawn = []
        for threshold in uniform.unbind(2):
            chance = kernel[..., 0, 0]
            drawn.append((threshold < chance).double())
            column = kernel[..., 1:, :1] / (chance + drawn[-1] - 1)[..., None, None]
            kernel = kernel[..., 1:, 1:].addcmul(column, kernel[..., :1, 1:], value=-1)
        return torch.stack(drawn, 2)


def _weighted(kernels: Tensor, present: Tensor, absent: Tensor) -> Tensor:
    """Return a + b L, [F, K, B, d, d]."""
    return present[:, None, ..., None] * kernels + torch.diag_embed(absent)[:, None]


def _marginal_kernels(kernels: Tensor, seen: Seen, folds: Folds) -> Tensor:
    """Return matrices whose principal minors are probabilities of presence, given the evidence."""
    present, absent = seen.values[folds], seen.absent[folds]
    weighted = _weighted(kernels, present, absent)
    above = present[:, None, ..., None] * kernels
    solved: Tensor = torch.linalg.solve_ex(weighted, above, left=False).result
    return solved


def _log_det(matrices: Tensor) -> Tensor:
    diagonal = matrices.detach().diagonal(0, -2, -1)
    scale = diagonal.where(diagonal > 0, 1).rsqrt()
    unit = matrices * scale[..., None] * scale[..., None, :]
    pivots = torch.linalg.lu_factor_ex(unit.detach()).LU.diagonal(0, -2, -1).abs()
    regular = pivots.amin(-1) > _LEAST_PIVOT
    logs = pivots.log().sum(-1)
    if matrices.requires_grad:
        identity = torch.eye(unit.shape[-1], dtype=unit.dtype, device=unit.device)
        logs = unit.where(regular[..., None, None], identity).slogdet().logabsdet
    return (logs - 2 * scale.log().sum(-1)).where(regular, -math.inf)

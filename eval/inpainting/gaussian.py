"""One Gaussian with a full covariance, as the rival that a circuit must beat."""

import math

import torch
from torch import Tensor

from pc_core import Circuit, GridGaussian, Product, Sum
from pc_core.circuits.leaves.gaussian import LOG_TWO_PI
from pc_core.circuits.leaves.grid import cosines
from tiramisu.guide import Guide

_RIDGES = [10 ** (power / 2) for power in range(-12, -1)]


class FullGaussian:
    """The mean and covariance of the `train` rows [N, D]. A ridge is added to the covariance."""

    def __init__(self, train: Tensor) -> None:
        self._mean, self._covariance = train.double().mean(0), train.double().T.cov()

    def log_probs(self, held_out: Tensor, *others: Tensor) -> list[float]:
        """Return nats a dimension for each set of rows, with the best ridge for `held_out`."""
        sizes, axes = torch.linalg.eigh(self._covariance)
        variances = sizes.clamp(min=0) + sizes.new_tensor(_RIDGES)[:, None]
        scores = [
            -0.5 * (squares / variances + variances.log() + LOG_TWO_PI).mean(1)
            for squares in (((x - self._mean) @ axes).square().mean(0) for x in (held_out, *others))
        ]
        return [float(score[scores[0].argmax()]) for score in scores]

    def guide(self, like: Guide, ridge: float) -> Guide:
        """Return it as a circuit of one leaf, all of whose coefficients are correlated."""
        shape, size = like.view.shape, math.prod(like.view.shape)
        waves, order = cosines(shape, self._mean.device)
        covariance = waves @ self._covariance @ waves.T
        covariance.diagonal().add_(ridge)
        std = covariance.diagonal().sqrt()
        correlation = covariance / torch.outer(std, std)
        leaf = GridGaussian(range(size), self._mean, std[order.argsort()].view(shape), correlation)
        circuit = Circuit(Sum([Product([leaf])]), shape=shape, metadata=like.circuit.metadata)
        return Guide(circuit.to(self._mean.device))

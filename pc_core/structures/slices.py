"""LearnSPN (Gens and Domingos, ICML 2013): split the columns, or else cluster the rows."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from pc_core.circuits.circuit import Circuit
from pc_core.circuits.evidence import CONTINUOUS
from pc_core.circuits.folding import check_limit
from pc_core.circuits.nodes import Gaussian, Node, Table
from pc_core.circuits.rewriting import product_of, sum_of
from pc_core.circuits.statistics import column_prior, mean_and_std
from pc_core.random import numpy_generator
from pc_core.structures.builder import circuit_for, require_positive
from pc_core.structures.columns import Categories, Data, describe
from pc_core.structures.information import binned, components, mutual_information

_MOST_BINS, _ROWS_IN_A_CELL = 16, 5
_CLUSTER_STEPS = 10
# More rows than this change no decision, so a larger slice is sampled.
_MOST_ROWS = 2**14
_MAX_ESTIMATES = 2**27


def learn_spn(
    train: Any,
    *,
    min_rows: int = 30,
    significance: float = 1e-4,
    smoothing: float = 1.0,
    categories: Categories = None,
    seed: int | None = 0,
) -> Circuit:
    """Return a fitted tree of sums over clusters of rows and products of independent columns.

    Args:
        min_rows: the columns of fewer rows than this are taken as independent.
        significance: the p-value below which a G-test finds two columns dependent.
        smoothing: the pseudocount that pulls each leaf towards the slice that it was cut from.
    """
    require_positive(min_rows=min_rows)
    if not (0 < significance < 1 and 0 < smoothing < math.inf):
        raise ValueError("significance must be between 0 and 1, and smoothing above 0")
    data = describe(train, categories)
    return circuit_for(_Learner(data, min_rows, significance, smoothing, seed).learn(), data)


@dataclass
class _Slice:
    """Some rows and columns: a product of the `single` columns and of `mixtures` of slices.

    Attributes:
        estimates: for each column, its categories' probabilities, or else its mean and variance.
    """

    rows: np.ndarray
    columns: np.ndarray
    estimates: np.ndarray
    single: np.ndarray = field(init=False)
    mixtures: list[list["_Slice"]] = field(default_factory=list)
    node: Node = field(init=False)


class _Learner:
    def __init__(
        self, data: Data, min_rows: int, significance: float, smoothing: float, seed: int | None
    ) -> None:
        assert data.values is not None
        values, categories = data.values.cpu(), data.categories.cpu()
        self.values = (values if values.dtype == torch.float64 else values.float()).numpy()
        self.categories, self.continuous = categories.numpy(), categories.numpy() == CONTINUOUS
        self.min_rows, self.smoothing, self.random = min_rows, smoothing, numpy_generator(seed)
        self.estimate_count = 0
        self.z = -statistics.NormalDist().inv_cdf(significance)
        prior, (mean, std) = column_prior(values, categories), mean_and_std(values)
        self.least_variance = prior.least_std.numpy() ** 2
        self.overall = np.pad(prior.frequencies.numpy(), [(0, 0), (0, int(categories.max() < 2))])
        self.overall[self.continuous, :2] = torch.stack([mean, std**2], 1).numpy()[self.continuous]

    def learn(self) -> Node:
        rows, columns = (np.arange(size) for size in self.values.shape)
        slices = [self._slice(rows, columns, self.overall)]
        for own in slices:
            self._split(own)
            slices += [cluster for clusters in own.mixtures for cluster in clusters]
        for own in reversed(slices):
            leaves = [product_of(self._leaves(own))] if own.single.any() else []
            own.node = product_of(leaves + [_mixture(clusters) for clusters in own.mixtures])
        return slices[0].node

    def _slice(self, rows: np.ndarray, columns: np.ndarray, prior: np.ndarray) -> _Slice:
        self.estimate_count += prior.size
        check_limit("estimates over all its slices", self.estimate_count, _MAX_ESTIMATES)
        values, continuous = self.values[rows][:, columns], self.continuous[columns]
        seen = ~np.isnan(values)
        total = seen.sum(0)[:, None] + self.smoothing
        codes = np.where(seen & ~continuous, values, prior.shape[1]).astype(int)
        cells = (codes + np.arange(len(columns)) * (prior.shape[1] + 1)).ravel()
        counts = np.bincount(cells, minlength=prior.size + len(columns)).reshape(len(columns), -1)
        estimates = (counts[:, :-1] + self.smoothing * prior) / total
        if continuous.any():
            own, total = values[:, continuous].astype(float), total[continuous, 0]
            before, variance = prior[continuous, :2].T
            mean = (np.nansum(own, 0) + self.smoothing * before) / total
            scatter = np.nansum((own - mean) ** 2, 0) + self.smoothing * variance
            least = self.least_variance[columns[continuous]]
            estimates[continuous, :2] = np.stack([mean, np.maximum(scatter / total, least)], 1)
        return _Slice(rows, columns, estimates)

    def _split(self, own: _Slice) -> None:
        own.single = np.ones(len(own.columns), bool)
        if len(own.rows) < max(2, self.min_rows):
            return
        values = self.values[own.rows][:, own.columns]
        varying = (np.fmin.reduce(values) < np.fmax.reduce(values)).nonzero()[0]
        if len(varying) < 2:
            return
        bins = min(max(2, math.isqrt(len(values) // _ROWS_IN_A_CELL)), _MOST_BINS)
        categories = torch.from_numpy(self.categories[own.columns[varying]])
        coarse = binned(torch.from_numpy(values[:, varying]), categories, bins)
        codes, sizes = (part.numpy() for part in coarse)
        sample: Any = slice(None)
        if len(codes) > _MOST_ROWS:
            sample = self.random.choice(len(codes), _MOST_ROWS, replace=False)
        labels = components(self._dependent(codes[sample], sizes))
        for label in (np.bincount(labels) > 1).nonzero()[0]:
            group = (labels == label).nonzero()[0]
            side = self._cluster(codes[:, group], sizes[group], sample)
            if side.any() and not side.all():
                places = varying[group]
                columns, prior = own.columns[places], own.estimates[places]
                own.mixtures.append(
                    [self._slice(own.rows[s], columns, prior) for s in (side, ~side)]
                )
                own.single[places] = False

    def _dependent(self, codes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        information = mutual_information(torch.from_numpy(codes), torch.from_numpy(sizes)).numpy()
        seen = ~np.isnan(codes)
        rows = len(codes) if seen.all() else seen.T.astype(np.float32) @ seen.astype(np.float32)
        present = sum((codes == code).any(0) for code in range(sizes.max())) - 1
        free = np.maximum(present, 1)
        freedom = np.outer(free, free)
        # Wilson and Hilferty's quantile of the chi-square distribution.
        spread = 2 / (9 * np.arange(1, freedom.max() + 1))
        critical = 2 / (9 * spread) * (1 - spread + self.z * np.sqrt(spread)) ** 3
        dependent: np.ndarray = 2 * rows * information > critical[freedom - 1]
        return dependent

    def _cluster(self, codes: np.ndarray, sizes: np.ndarray, sample: Any) -> np.ndarray:
        """Return each row's side in a mixture of two factorised components, fitted by EM."""
        owners = np.arange(len(sizes)).repeat(sizes)
        starts = sizes.cumsum() - sizes
        everything = (codes[:, owners] == np.arange(len(owners)) - starts[owners]).astype(
            np.float32
        )
        hot = everything[sample]
        # Power iteration starts it along the direction of most variance.
        lean = self.random.standard_normal(len(hot), np.float32)
        for _ in range(4):
            lean = hot @ ((lean - lean.mean()) @ hot)
            lean /= max(abs(lean).max(), 1e-30)
        shares, counts = (lean > lean.mean()).astype(np.float32), hot.sum(0)
        for _ in range(_CLUSTER_STEPS):
            both = np.stack([mine := shares @ hot, np.maximum(counts - mine, 0)]) + np.float32(0.1)
            logs = np.log(both / np.add.reduceat(both, starts, 1)[:, owners])
            weight = float(shares.sum())
            bias = math.log((weight + 1) / (len(hot) - weight + 1))
            shares = 0.5 + 0.5 * np.tanh((hot @ (logs[0] - logs[1]) + bias) / 2)
        side: np.ndarray = everything @ (logs[0] - logs[1]) + bias > 0
        return side

    def _leaves(self, own: _Slice) -> list[Node]:
        leaves = list[Node]()
        columns, estimates = own.columns[own.single].tolist(), own.estimates[own.single, None]
        for column, row in zip(columns, estimates, strict=True):
            if self.continuous[column]:
                arrays = {"mean": row[:, 0], "log_std": np.log(row[:, 1]) / 2}
                leaves.append(Gaussian.restored(1, (), (column,), arrays))
            else:
                arrays = {"values": row[:, : self.categories[column]]}
                leaves.append(Table.restored(1, (), (column,), arrays))
        return leaves


def _mixture(clusters: list[_Slice]) -> Node:
    """A cluster that is itself one mixture merges in."""
    inputs, waiting = list[_Slice](), list(clusters)
    for own in waiting:
        if len(own.mixtures) == 1 and not own.single.any():
            waiting += own.mixtures[0]
        else:
            inputs.append(own)
    sizes = np.array([[len(own.rows) for own in inputs]])
    return sum_of([own.node for own in inputs], sizes / sizes.sum())

"""What every layer of leaves can do."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pc_core.circuits.evidence import Batch
from pc_core.circuits.layers import Counts, Folds, Layer, stacked
from pc_core.circuits.nodes import Node


class Prior(NamedTuple):
    """What the training data say of each column.

    Attributes:
        frequencies: [D, C], all positive; tables are smoothed towards them.
        least_std: [D], the narrowest that a Gaussian may become.
        mean: [D], of the continuous columns.
        variance: [D], of the same.
    """

    frequencies: Tensor
    least_std: Tensor
    mean: Tensor
    variance: Tensor


class LeafLayer(Layer, ABC):
    """Leaves over `variables` [F, d].

    Methods take `seen`, which `observe` makes of B rows, and work on some `folds`. `flows`
    [F, B, K] are the probabilities that each unit produced each row.

    Attributes:
        scratch: the numbers that it needs for each row, if they are far more than its units.
    """

    variables: Tensor
    scratch = 0
    capturable = False

    def __init__(self, nodes: list[Node], first: int, dtype: torch.dtype) -> None:
        super().__init__(nodes, first)
        variables = torch.tensor([node.variables for node in nodes])
        self.register_buffer("variables", variables, persistent=False)
        self._add_parameters(nodes, dtype)

    def _add_parameters(self, nodes: list[Node], dtype: torch.dtype) -> None:
        for name in nodes[0].arrays:
            self.register_parameter(name, nn.Parameter(stacked(nodes, name, dtype)))

    @abstractmethod
    def observe(self, batch: Batch, dtype: torch.dtype) -> Any:
        """Pick out and arrange these leaves' evidence."""

    @abstractmethod
    def log_values(self, seen: Any, folds: Folds) -> Tensor:
        """Return the log-likelihood [F, B, K] of the evidence."""

    def log_product(self, seen: Any, folds: Folds, count: int) -> Tensor:
        """Return the sums of `log_values` over each run of `count` folds."""
        return self.scaled(self.log_values(seen, folds), folds).unflatten(0, (-1, count)).sum(1)

    def scaled(self, logs: Tensor, folds: Folds) -> Tensor:
        """Add `log_scale` [F, K], which a product or a power of densities has."""
        log_scale = self._parameters.get("log_scale")
        return logs if log_scale is None else logs + log_scale[folds, None]

    @abstractmethod
    def log_peaks(self, seen: Any, folds: Folds) -> Tensor:
        """Return `log_values` with what is unknown at its mode, up to a constant for each row."""

    @abstractmethod
    def moments(
        self, seen: Any, folds: Folds, flows: Tensor, origin: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the posterior means of t and t², summed by `flows`: [F, B, d] in float64.

        t is x - `origin` [F, B, d]. The origin of a discrete variable is 0.
        """

    @abstractmethod
    def decode(
        self, seen: Any, folds: Folds, flows: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        """Return [F, B, d]: draws from the units that one-hot `flows` pick, or else their modes."""


class CountedLayer(LeafLayer):
    """Leaves that EM can fit.

    Attributes:
        origin: [F, d] in float64, set by `prior`. The statistics of a continuous variable are
            those of x - `origin`, so that a large mean does not cancel the variance's digits.
    """

    origin: Tensor

    def __init__(self, nodes: list[Node], first: int, dtype: torch.dtype) -> None:
        super().__init__(nodes, first, dtype)
        origin = torch.zeros_like(self.variables, dtype=torch.float64)
        self.register_buffer("origin", origin, persistent=False)

    @abstractmethod
    def new_counts(self) -> Counts:
        """Return sufficient statistics of zero."""

    @abstractmethod
    def count(self, seen: Any, folds: Folds, flows: Tensor, counts: Counts) -> None:
        """Add the expected sufficient statistics to `counts`."""

    def prior(self, columns: Prior) -> Tensor:
        """Set `origin`, and return what `maximise` needs of the columns."""
        self.origin = columns.mean[self.variables]
        return columns.least_std[self.variables]

    def smooth_counts(self, counts: Counts, variance: Tensor, pseudocount: float) -> Counts:
        """Return `counts` with `pseudocount` more rows in each unit, from N(`origin`, `variance`).

        `variance` is [F, 1, d]. Leaves that `maximise` smooths return `counts` as they are.
        """
        return counts

    @abstractmethod
    def maximise(self, counts: Counts, prior: Tensor, pseudocount: float) -> None:
        """Set the parameters from sufficient statistics."""


def add_at(totals: Tensor, folds: Folds, more: Tensor) -> None:
    if isinstance(folds, slice):
        totals[folds].add_(more)
    else:
        totals.index_add_(0, folds, more.to(totals.dtype))

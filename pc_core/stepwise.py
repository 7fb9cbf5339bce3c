"""The running averages behind stepwise EM, for any model."""

from dataclasses import dataclass

from torch import Tensor

# A batch's weight grows as this power, less one, of the data seen before it.
_FORGETTING = 3
_MIN_SCALE = 1e-6


@dataclass
class RunningCounts:
    """Expected counts, averaged over batches so that recent ones weigh more.

    The average for one observation is `sums * scale`. Forgetting shrinks `scale` alone, so an
    update touches only the rows that it adds to.

    Attributes:
        seen: the observations behind the sums so far.
        total: the observations in the whole data set. A batch of that size is a step of plain EM.
    """

    sums: dict[str, Tensor]
    scale: float
    seen: int
    total: int

    @property
    def unit(self) -> float:
        """The factor that turns `sums` into counts of distinct observations."""
        return self.scale * min(self.seen, self.total)

    def admit(self, size: int, rate: float | None = None) -> float:
        """Make room for `size` observations, and return the weight to add each one's counts with.

        `rate` is their share of the new average; by default it falls as more data is seen.
        """
        if rate is None:
            rate = _FORGETTING * size / (self.seen + _FORGETTING * size)
        rate = min(max(rate, size / self.total), 1.0)
        self.seen += size
        self.scale *= 1 - rate
        if self.scale * self.total < _MIN_SCALE:
            for sums in self.sums.values():
                sums *= self.scale * self.total
            self.scale = 1 / self.total
        return rate / size / self.scale

    def update(self, counts: dict[str, Tensor], size: int, rows: dict[str, Tensor]) -> None:
        """Blend in the counts of `size` observations; those named in `rows` hold only such rows."""
        if size == 0:
            return
        weight = self.admit(size)
        for name, found in counts.items():
            if name in rows:
                self.sums[name].index_add_(0, rows[name], found, alpha=weight)
            else:
                self.sums[name].add_(found, alpha=weight)

"""Automata whose transitions add to an integer counter that is kept beside the state."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gelato.arrays import Array
from gelato.compiler.automata.automaton import ACCEPT, REJECT, Automaton
from gelato.limits import check_size

# The verdict of a phase that rejects whether or not the count is negated.
INVALID = -1


class Bounds(NamedTuple):
    """The counts that are accepted, inclusive. A `high` of None is no upper bound."""

    low: int = 0
    high: int | None = None

    @property
    def max_index(self) -> int:
        """The count from which all larger ones behave alike."""
        return self.low if self.high is None else self.high + 1

    def contains(self, counts: Array) -> Array:
        is_within: Array = (counts >= self.low) & (self.high is None or counts <= self.high)
        return is_within


@dataclass(frozen=True, eq=False)
class CountAutomaton:
    """An automaton whose states are phases, such as "inside a word", and exclude the count.

    Attributes:
        phases: its verdicts apply if the count is within bounds.
        increments: what each transition adds to the counter, [phases, classes].
        final_increments: what ending the text in each phase adds to it.
    """

    phases: Automaton
    increments: Array
    final_increments: Array

    def expand(self, bounds: Bounds, close_from: int | None, negated: bool = False) -> Automaton:
        """Return the automaton whose states include the count.

        Args:
            close_from: the least count at which a closing verdict applies; None is never.
            negated: accept exactly the texts that it would reject.
        """
        phases = self.phases
        limit = max(bounds.max_index, close_from or 0)
        phase_count, class_count = phases.table.shape
        check_size((limit + 1) * phase_count, class_count)
        counts = np.arange(limit + 1, dtype=np.int32)[:, None]
        table = np.minimum(counts[..., None] + self.increments, limit) * phase_count + phases.table
        totals = counts + self.final_increments
        verdicts = phases.verdicts * bounds.contains(totals)
        closes = close_from is not None and totals >= close_from
        verdicts = np.where(closes, verdicts, verdicts.clip(max=ACCEPT))
        if negated:
            verdicts = np.where(verdicts == REJECT, ACCEPT, REJECT)
        verdicts[:, phases.verdicts == INVALID] = REJECT
        return Automaton(
            table.reshape(-1, class_count),
            verdicts.ravel(),
            phases.classes,
            (counts * phase_count + phases.clusters).ravel(),
            np.tile(phases.ranks, limit + 1),
        ).minimize()

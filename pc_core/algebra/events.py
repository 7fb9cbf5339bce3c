"""The probabilities of logical events and of counts, under any smooth, decomposable circuit."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pc_core.algebra.operations import require
from pc_core.algebra.polynomials import expand
from pc_core.algebra.restriction import checked_variables, restricted
from pc_core.circuits.circuit import Circuit
from pc_core.circuits.nodes import Node
from pc_core.circuits.rewriting import bottom_up, variables_in, weights_of

MAX_CNF_WORK = 2**27
# A combination of two states costs as much as this many units.
_STATE_COST = 16

Clause = Mapping[int, int | Iterable[int]]


def count_probabilities(
    p: Circuit, variables: Iterable[int], *, value: int = 1, given: Any = None
) -> Tensor:
    """Return the probabilities [n + 1] that 0 to n of the n variables equal `value`."""
    counts = _counts(p, variables, [], value, given)
    return p.guard_result(counts, "`count_probabilities`", given)


def at_least(
    p: Circuit, k: int, variables: Iterable[int], *, value: int = 1, given: Any = None
) -> float:
    """Return the probability that k or more of the variables equal `value`."""
    if not isinstance(k, int | np.integer):
        raise ValueError(f"k must be a whole number, not {k!r}")
    return min(1.0, float(_counts(p, variables, [], value, given)[max(k, 0) :].sum()))


def more_than(
    p: Circuit, these: Iterable[int], those: Iterable[int], *, value: int = 1, given: Any = None
) -> float:
    """Return the probability that more of `these` variables than of `those` equal `value`."""
    require("a count", [p])
    first, second = ({*checked_variables(p, group)} for group in (these, those))
    if first == second:
        return 0.0
    counts = _counts(p, first - second, list(second - first), value, given)
    return min(1.0, float(counts[len(second - first) + 1 :].sum()))


def _counts(p: Circuit, hits: Iterable[int], misses: list[int], value: int, given: Any) -> Tensor:
    """Count the `hits` that equal `value` and the `misses` that do not."""
    require("a count", [p])
    variables = checked_variables(p, [*hits, *misses] if misses else hits)
    root = restricted(p, variables, given, "a count", tables=True)
    most, opposed = int(p.categories[variables].max()), set(misses)
    if value not in range(most):
        raise ValueError(f"value must be a category from 0 to {most - 1}, not {value!r}")

    def leaf(node: Node) -> Tensor:
        entries = node.arrays["values"]
        counted = (np.arange(entries.shape[1]) == value) != (node.variables[0] in opposed)
        return torch.tensor(entries @ np.stack([~counted, counted], 1))[None]

    return expand(root, leaf, len(variables))[0].clamp(0, 1)


def cnf_probability(p: Circuit, clauses: Iterable[Clause], *, given: Any = None) -> float:
    """Return the probability that every clause holds.

    A clause maps variables to a value or to several, and holds if any variable has one of its own.
    """
    require("a logical event", [p])
    formula = _Formula(p, clauses)
    if formula.has_empty_clause or not formula.satisfies:
        return float(not formula.has_empty_clause)
    root = restricted(p, formula.satisfies, given, "a logical event", tables=True)
    found = bottom_up(root, formula.leaf, formula.product, formula.mix)
    return min(1.0, max(0.0, float(found.masses.sum())))


class _States(NamedTuple):
    """A node's `masses` [S, K], apart for each set of clauses that its variables can satisfy."""

    scope: int
    satisfied: list[int]
    masses: Tensor


class _Formula:
    """Sets of clauses are bit masks. Only clauses that reach outside a scope tell states apart."""

    def __init__(self, p: Circuit, clauses: Iterable[Clause]) -> None:
        listed = list(clauses) if isinstance(clauses, Iterable) else [None]
        sizes = p.categories.tolist()
        # For each variable and category, the clauses that it satisfies.
        self.satisfies: dict[int, dict[int, int]] = defaultdict(lambda: defaultdict(int))
        self.mentions: dict[int, list[int]] = defaultdict(list)
        self.scopes: list[int] = []
        self.work = 0
        for number, clause in enumerate(listed):
            if not isinstance(clause, Mapping):
                raise ValueError("clauses are a list of mappings, such as [{0: 1, 3: 0}, {2: 1}]")
            variables = checked_variables(p, clause) if clause else []
            self.scopes.append(sum(1 << variable for variable in variables))
            for variable, values in zip(variables, clause.values(), strict=True):
                self.mentions[variable].append(number)
                own = self.satisfies[variable]
                for value in values if isinstance(values, Iterable) else [values]:
                    if value not in range(sizes[variable]):
                        raise ValueError(f"variable {variable} has no category {value!r}")
                    own[int(value)] |= 1 << number
        self.has_empty_clause = 0 in self.scopes

    def leaf(self, node: Node) -> _States:
        (variable,), masses = node.variables, torch.tensor(node.arrays["values"].T)
        states = [self.satisfies[variable][value] for value in range(len(masses))]
        closed = self._closed(1 << variable, 1 << variable)
        kept = [i for i, state in enumerate(states) if state & closed == closed]
        return _merged(1 << variable, [states[i] for i in kept], masses[kept])

    def product(self, parts: list[tuple[_States, np.ndarray]]) -> _States:
        chosen = [own._replace(masses=own.masses[:, units]) for own, units in parts]
        # Neighbouring columns tend to share clauses, which then close early.
        return functools.reduce(self._times, sorted(chosen, key=lambda own: own.scope))

    def mix(self, node: Node, inputs: list[_States]) -> _States:
        blocks = torch.tensor(weights_of(node)).split([own.masses.shape[1] for own in inputs], 1)
        states = [state for own in inputs for state in own.satisfied]
        self._spend(len(states), node.width)
        masses = [own.masses @ block.T for own, block in zip(inputs, blocks, strict=True)]
        return _merged(inputs[0].scope, states, torch.cat(masses))

    def _times(self, a: _States, b: _States) -> _States:
        self._spend(len(a.satisfied) * len(b.satisfied), a.masses.shape[1])
        scope = a.scope | b.scope
        closed = self._closed(scope, min(a.scope, b.scope, key=int.bit_count))
        states = [mine | theirs for mine in a.satisfied for theirs in b.satisfied]
        kept = [i for i, state in enumerate(states) if state & closed == closed]
        places, count = torch.tensor(kept, dtype=torch.long), max(1, len(b.satisfied))
        masses = a.masses[places // count] * b.masses[places % count]
        return _merged(scope, [states[i] for i in kept], masses)

    def _closed(self, scope: int, added: int) -> int:
        """Return the clauses inside `scope` that mention an `added` variable."""
        numbers = (n for variable in variables_in(added) for n in self.mentions[variable])
        inside = (1 << n for n in numbers if not self.scopes[n] & ~scope)
        return functools.reduce(operator.or_, inside, 0)

    def _spend(self, states: int, width: int) -> None:
        self.work += states * (width + _STATE_COST)
        if self.work > MAX_CNF_WORK:
            raise ValueError(
                "too many clauses span the circuit's products: the event needs more than the limit "
                f"of {MAX_CNF_WORK:,} steps"
            )


def _merged(scope: int, states: list[int], masses: Tensor) -> _States:
    numbers: dict[int, int] = {}
    places = torch.tensor([numbers.setdefault(s, len(numbers)) for s in states], dtype=torch.long)
    totals = masses.new_zeros(len(numbers), masses.shape[1]).index_add_(0, places, masses)
    return _States(scope, list(numbers), totals)

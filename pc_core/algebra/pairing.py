"""The product of two circuits, planned as pairs of their nodes.

A pair stands for every product of a unit of one node with a unit of the other. Pairs that are zero
everywhere are dropped, so deterministic circuits stay small.
"""

from collections import defaultdict
from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pc_core.algebra import leaves
from pc_core.circuits.folding import check_limit
from pc_core.circuits.nodes import Node, Sum
from pc_core.circuits.properties import scopes_of
from pc_core.circuits.rewriting import Factor, check_entries, factors, variables_in

MAX_PAIRS = 2**20


@dataclass(eq=False)
class Term:
    """A product of factors. With none, it is the constant 1."""

    factors: Sequence[Factor]
    width: int
    parts: dict[tuple[int, ...], "Term"] = field(default_factory=dict)

    def part(self, places: list[int]) -> Factor | tuple["Term", np.ndarray]:
        """Return the product of some of the factors, and which unit of it each unit takes."""
        if len(places) < 2:
            return self.factors[places[0]] if places else (ONE, np.zeros(self.width, int))
        key = tuple(places)
        if key not in self.parts:
            self.parts[key] = Term([self.factors[i] for i in places], self.width)
        return self.parts[key], np.arange(self.width)


ONE = Term((), 1)
type Side = Node | Term


@dataclass(eq=False)
class Pair:
    """`live` [a's units, b's] is False where a product is surely zero everywhere."""

    a: Side
    b: Side
    live: np.ndarray


class Part(NamedTuple):
    pair: Pair
    first: np.ndarray
    second: np.ndarray


@dataclass(eq=False)
class Join(Pair):
    """Two terms: a product of `parts` over separate variables."""

    parts: list[Part]


@dataclass(eq=False)
class Mix(Pair):
    """A sum and anything: a sum over the `grid` of pairs of their terms."""

    grid: list[list[Pair]]


type Planner = Generator[tuple[Side, Side], Pair, Pair]


def plan(a: Node, b: Node, query: str) -> list[Pair]:
    """Return the pairs under two sums, each after those that it is made of."""
    return _Planning(a, b, query).run(a, b)


class _Planning:
    def __init__(self, a: Node, b: Node, query: str) -> None:
        self.scopes, self.query = scopes_of(a) | scopes_of(b), query
        self.terms: dict[Node, Term] = {}
        self.groups: dict[Hashable, list[tuple[list[int], list[int]]]] = {}
        self.pairs = self.entries = 0

    def run(self, a: Node, b: Node) -> list[Pair]:
        """Recurse through generators, since a chain may be deeper than Python's stack."""
        done: dict[tuple[Side, Side], Pair] = {}
        stack: list[Planner] = [self._pair(a, b)]
        answer = None
        while stack:
            try:
                sides = next(stack[-1]) if answer is None else stack[-1].send(answer)
                if (answer := done.get(sides)) is None:
                    stack.append(self._pair(*sides))
            except StopIteration as finished:
                answer = done[finished.value.a, finished.value.b] = finished.value
                stack.pop()
        return list(done.values())

    def _pair(self, a: Side, b: Side) -> Planner:
        self._spend(entries=a.width * b.width)
        if isinstance(a, Term) and isinstance(b, Term):
            return (yield from self._join(a, b))
        if isinstance(a, Sum) or isinstance(b, Sum):
            return (yield from self._mix(a, b))
        if isinstance(a, Node) and isinstance(b, Node):
            return Pair(a, b, leaves.overlaps(a, b))
        if ONE not in (a, b):
            raise self._incompatible(self.scopes[a if isinstance(a, Node) else b])  # type: ignore[index]
        return Pair(a, b, np.ones((a.width, b.width), bool))

    def _mix(self, a: Side, b: Side) -> Planner:
        mine, theirs = self._terms(a), self._terms(b)
        # Each pair of terms has at least as many parts as the shorter has factors.
        sizes = [np.array([len(term.factors) for term in terms]) for terms in (mine, theirs)]
        self._spend(pairs=len(mine) * len(theirs))
        check_limit("pairs of nodes", int(np.minimum.outer(*sizes).sum()), MAX_PAIRS)
        self._spend(entries=sum(t.width for t in mine) * sum(t.width for t in theirs))
        grid: list[list[Pair]] = [[] for _ in mine]
        for row, first in zip(grid, mine, strict=True):
            for second in theirs:
                row.append((yield first, second))
        live = grid[0][0].live
        if len(mine) * len(theirs) > 1:
            live = np.vstack([np.hstack([pair.live for pair in row]) for row in grid])
        if isinstance(a, Sum):
            live = leaves.boolean_product(a.arrays["weights"] != 0, live)
        if isinstance(b, Sum):
            live = leaves.boolean_product(live, b.arrays["weights"].T != 0)
        return Mix(a, b, live, grid)

    def _join(self, a: Term, b: Term) -> Planner:
        groups = self._groups(a, b)
        self._spend(pairs=len(groups))
        sides = [(a.part(mine), b.part(theirs)) for mine, theirs in groups]
        # Leaves come first: if they rule the pair out, the rest need not be compatible.
        sides.sort(key=lambda pair: not all(_is_leaf(side) for side, _ in pair))
        live, parts = np.ones((a.width, b.width), bool), []
        for (mine, first), (theirs, second) in sides:
            if isinstance(mine, Term) and isinstance(theirs, Term):
                scopes = (sum(self.scopes[f.node] for f in t.factors) for t in (mine, theirs))
                raise self._incompatible(next(scopes) & next(scopes))
            pair = yield mine, theirs
            parts.append(Part(pair, first, second))
            live &= pair.live[first[:, None], second]
            if not live.any():
                return Join(a, b, live, [])
        return Join(a, b, live, parts)

    def _groups(self, a: Term, b: Term) -> list[tuple[list[int], list[int]]]:
        """Group the factors of both terms that are linked by common variables."""
        key = tuple(tuple(self.scopes[factor.node] for factor in t.factors) for t in (a, b))
        if key not in self.groups:
            self.groups[key] = _linked(*key)
        return self.groups[key]

    def _terms(self, side: Side) -> list[Term]:
        if isinstance(side, Term):
            return [side]
        nodes = side.children or (side,)
        for node in nodes:
            if node not in self.terms:
                self.terms[node] = Term(factors(node), node.width)
        return [self.terms[node] for node in nodes]

    def _spend(self, pairs: int = 0, entries: int = 0) -> None:
        self.pairs, self.entries = self.pairs + pairs, self.entries + entries
        check_limit("pairs of nodes", self.pairs, MAX_PAIRS)
        check_entries(self.entries)

    def _incompatible(self, scope: int) -> ValueError:
        variables = variables_in(scope)
        listed = ", ".join(map(str, variables[:8])) + ", ..." * (len(variables) > 8)
        return ValueError(
            f"{self.query} needs compatible circuits, and these split the variables {listed} in "
            "different ways"
        )


def _is_leaf(side: Side) -> bool:
    return isinstance(side, Node) and not side.children


def _linked(mine: Sequence[int], theirs: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """Return the places of the scopes in each connected group; each side's are disjoint."""
    same = {scope: j for j, scope in enumerate(theirs)}
    groups: list[tuple[list[int], list[int]]] = []
    rest = []
    for i, scope in enumerate(mine):
        if scope in same:
            groups.append(([i], [same.pop(scope)]))
        else:
            rest.append(i)
    # Each of their scopes is labelled with a group, and groups merge when one of mine spans them.
    labels = {j: j for j in same.values()}
    members: dict[int, list[int]] = defaultdict(list)
    covered = sum(same)
    for i in rest:
        met = {labels[j] for j in labels if theirs[j] & mine[i]} if mine[i] & covered else set()
        if not met:
            groups.append(([i], []))
            continue
        label = met.pop()
        members[label] += [i, *(k for other in met for k in members.pop(other, []))]
        if met:
            labels = {j: label if own in met else own for j, own in labels.items()}
    by_label: dict[int, list[int]] = defaultdict(list)
    for j, label in labels.items():
        by_label[label].append(j)
    return groups + [(sorted(members[label]), own) for label, own in by_label.items()]

"""The compiled form of a constraint that decoding reads: integer tables over tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gelato.arrays import Array, deduplicate_within_rows
from gelato.compiler.automata.automaton import REJECT, Automaton
from gelato.compiler.automata.counters import Bounds, CountAutomaton
from gelato.compiler.automata.operations import intersect_all
from gelato.compiler.distances import (
    COUNTER_COUNT,
    UNREACHABLE_DISTANCE,
    DistanceTable,
    Edges,
    build_distance_table,
)
from gelato.compiler.lazy.bans import BanAutomaton
from gelato.compiler.routes import END, FORBIDDEN, Routes
from gelato.limits import check_size
from gelato.tokenization.vocabulary import Vocabulary

# The index of each counter. Without an end token, the first counts tokens in place of words.
WORDS, SENTENCES = range(COUNTER_COUNT)
# The nats that a token pays for spelling a banned word. Without it, a model that insists on the
# word writes it and appends letters, as in "Parisis".
SPELLED_BAN_PENALTY = 12.0


class Counter(NamedTuple):
    automaton: CountAutomaton
    bounds: Bounds


@dataclass(frozen=True, eq=False)
class TokenAutomaton:
    """An automaton over token routes, with counters, and what is feasible in it.

    It does not depend on the budget, unless the model has no end token. It starts in state 0. Its
    last two states are `finished`, after an end token, and `dead`.

    Attributes:
        route_edges: the edge that each route takes from each state, [states, routes].
        edges: their targets and increments, [states, edges].
        verdicts: [states]; they apply if the counters are within `bounds`.
        pending_sentences: what ending the text in each state adds to the sentence counter.
        spells_ban: the states in which the text ends in a banned word, and so must continue it.
        close_from: the least sentence count at which a closing verdict applies.
        merges_into_eos: where the text is complete, rejected tokens count as the end token.
        has_keywords: whether the constraint requires any.
        factors: automata over `routes.classes`, whose look-aheads are multiplied.
        factor_states: [states, factors in the product]. The other factors are groups of keywords
            that, like `bans`, a `LazyProduct` tracks on the host.
        derived: data that the look-ahead derives from the factors, for reuse.
    """

    routes: Routes
    route_edges: Array
    edges: Edges
    verdicts: Array
    pending_sentences: Array
    spells_ban: Array
    bounds: tuple[Bounds, ...]
    distances: DistanceTable
    factors: tuple[Automaton, ...]
    factor_states: Array
    close_from: int = 0
    merges_into_eos: bool = False
    has_keywords: bool = False
    bans: BanAutomaton | None = None
    derived: dict[Any, Any] = field(default_factory=dict, repr=False)

    @property
    def vocabulary(self) -> Vocabulary:
        return self.routes.alphabet.vocabulary

    @property
    def finished(self) -> int:
        return len(self.verdicts) - 2

    @property
    def dead(self) -> int:
        return len(self.verdicts) - 1

    @property
    def lazy_factors(self) -> tuple[Automaton, ...]:
        return self.factors[self.factor_states.shape[1] :]

    @property
    def is_lazy(self) -> bool:
        return bool(self.lazy_factors) or self.bans is not None

    @property
    def has_counters(self) -> bool:
        return any(bounds.max_index for bounds in self.bounds)

    @property
    def start_distance(self) -> int:
        """The fewest tokens of a text, ignoring the lazy parts; or UNREACHABLE_DISTANCE."""
        return int(self.distances.get_distances(np.array(0), np.zeros(COUNTER_COUNT, int)))

    @property
    def nbytes(self) -> int:
        """An estimate of the memory that it holds."""
        arrays = [self.route_edges, *self.edges, self.distances.values, self.routes.token_classes]
        arrays += [self.routes.classes, *(factor.table for factor in self.factors)]
        return 2 * sum(array.nbytes for array in arrays) + (self.bans.nbytes if self.bans else 0)


def multiply_parts(
    factors: Sequence[Automaton], counters: dict[int, Counter]
) -> tuple[Automaton, Array]:
    """Return the product of `factors` and the counters' phases, and its component states."""
    phases = [counter.automaton.phases for counter in counters.values()]
    # The factors alone decide where a text closes.
    phases = [replace(each, verdicts=(each.verdicts > REJECT).astype(int)) for each in phases]
    return intersect_all([*factors, *phases])


def build_token_automaton(
    product: Automaton,
    components: Array,
    factors: Sequence[Automaton],
    counters: dict[int, Counter],
    routes: Routes,
    exact_length: int | None = None,
) -> TokenAutomaton:
    """Add end tokens, split characters, counters and distances to the result of `multiply_parts`.

    Args:
        factors: those in the product, and then any lazy ones.
        counters: by their index, WORDS or SENTENCES.
        routes: for classes that refine those of every factor and counter.
        exact_length: the tokens of every text, for a model that has no end token.
    """
    finished = len(product)
    check_size(finished, len(routes.costs))
    targets = routes.compute_targets(product.refine_classes(routes.classes).table)[0]
    targets = np.pad(targets, ((0, 2), (0, 0)), constant_values=finished + 1)
    targets[:, FORBIDDEN] = finished + 1
    verdicts = np.append(product.verdicts, [REJECT, REJECT])
    targets[:, END] = np.where(verdicts == REJECT, finished + 1, finished)
    targets[finished, END] = finished

    factor_count = components.shape[1] - len(counters)
    bounds = [Bounds()] * COUNTER_COUNT
    increments: dict[int, Array] = {}
    for (index, counter), phases in zip(counters.items(), components.T[factor_count:], strict=True):
        bounds[index] = counter.bounds
        increments[index] = np.pad(_sum_increments(counter, routes)[phases], ((0, 2), (0, 0)))
    costs = routes.lengths.copy()
    costs[END] = 0
    if exact_length is not None:
        bounds[WORDS] = Bounds(exact_length, exact_length)
        steps = (routes.costs + 1) * (np.arange(len(costs)) != END)
        increments[WORDS] = np.broadcast_to(steps, targets.shape)

    route_edges, edges = _find_edges(targets, increments, costs)
    pending = increments[SENTENCES][:, END] if SENTENCES in increments else np.zeros_like(verdicts)
    return TokenAutomaton(
        routes,
        route_edges,
        edges,
        verdicts,
        pending.copy(),
        np.zeros(len(verdicts), bool),
        tuple(bounds),
        build_distance_table(edges, finished, tuple(bounds)),
        tuple(factor.refine_classes(routes.classes) for factor in factors),
        components[:, :factor_count],
    )


def _sum_increments(counter: Counter, routes: Routes) -> Array:
    """Return what each route adds to the counter in each phase, [phases, routes]."""
    phases = counter.automaton.phases
    increments = replace(phases, table=counter.automaton.increments).refine_classes(routes.classes)
    table = phases.refine_classes(routes.classes).table
    totals = routes.compute_targets(table, increments.table)[1]
    totals[:, END] = counter.automaton.final_increments
    return totals


def _find_edges(targets: Array, increments: dict[int, Array], costs: Array) -> tuple[Array, Edges]:
    """Merge the routes that have the same target and increments, all [states, routes]."""
    base = 1 + max((int(each.max()) for each in increments.values()), default=0)
    codes = targets if len(targets) * base**COUNTER_COUNT < 2**31 else targets.astype(np.int64)
    for each in increments.values():
        codes = codes * base + each
    codes, route_edges = deduplicate_within_rows(codes)
    edge_increments = np.zeros((*codes.shape, COUNTER_COUNT), np.int32)
    for index in reversed(increments):
        codes, edge_increments[..., index] = np.divmod(codes, base)
    edge_costs = np.full(codes.shape, UNREACHABLE_DISTANCE, np.int32)
    for cost in np.unique(costs[costs < UNREACHABLE_DISTANCE])[::-1]:
        np.put_along_axis(edge_costs, route_edges[:, costs == cost], cost, 1)
    return route_edges, Edges(codes.astype(np.int32), edge_increments, edge_costs)

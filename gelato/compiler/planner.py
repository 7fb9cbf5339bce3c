"""Chooses, from size estimates, how one constraint is represented, and builds that."""

import math
from collections import defaultdict
from dataclasses import replace
from enum import Enum, auto
from functools import reduce

import numpy as np

from gelato.arrays import Array, intersect_classes
from gelato.compiler.automata.automaton import ACCEPT, REJECT, Automaton
from gelato.compiler.automata.counters import Bounds
from gelato.compiler.automata.operations import combine, intersect_all
from gelato.compiler.builder import AutomatonBuilder, SharedAutomata
from gelato.compiler.distances import UNREACHABLE_DISTANCE
from gelato.compiler.lazy.bans import BanAutomaton
from gelato.compiler.routes import Routes, refine_for_routes
from gelato.compiler.token_automaton import (
    SENTENCES,
    WORDS,
    Counter,
    TokenAutomaton,
    build_token_automaton,
    multiply_parts,
)
from gelato.constraints import All, Constraint, Contains, Count, Sentences, Words
from gelato.constraints.traversal import (
    is_ban,
    is_keyword,
    iterate_literals,
    list_conjuncts,
    list_keywords,
)
from gelato.errors import TooLarge, Unsatisfiable
from gelato.limits import MAX_CONJUNCTS, MAX_KEYWORD_FORMS, MAX_UNORDERED_KEYWORDS

# Unordered keywords are multiplied out up to this many, and up to this many estimated states.
MAX_EAGER_KEYWORDS = 10
_MAX_EAGER_STATES = 40_000
# Distances with counters take many passes over the states.
_COUNTER_COST = 8
# Bans of more letters than this in all are lazy.
MAX_EAGER_BAN_LETTERS = 200
# The look-ahead is joint up to this many clusters of states times hidden states.
_MAX_JOINT_CELLS = 320 * 2048
_MAX_JOINT_CLUSTERS = 1024
# Larger counts are never part of the automaton's states.
_MAX_EXPANDED_COUNTS = {Words: 32, Sentences: 3}
_GROUP_SIZE = 4
_MAX_GROUP_SIZE = 6


class Mode(Enum):
    """Which of the texts that meet a constraint an automaton accepts."""

    FIRST_SENTENCE = auto()  # natural texts, closing at the first sentence end where all holds
    FIRST_MATCH = auto()  # natural texts, closing wherever the constraint first holds
    NATURAL = auto()
    EXACT = auto()
    LITERAL = auto()  # exact, and no token ever counts as the end token


def abbreviate(constraint: Constraint) -> str:
    """Return the `repr` of `constraint`, shortened for an error message."""
    text = repr(constraint)
    return text if len(text) <= 200 else text[:197] + "..."


class Planner:
    """Builds the automaton of one constraint in one mode.

    Args:
        prompt: the text before; only its last character matters.
        hidden_state_count: the guide's, which decides how large a look-ahead is affordable.

    Raises:
        TooLarge: if `constraint` has too many parts.
    """

    def __init__(
        self,
        constraint: Constraint,
        shared: SharedAutomata,
        prompt: str,
        mode: Mode,
        hidden_state_count: int,
    ) -> None:
        parts = list_conjuncts(constraint)
        _check_counts([part for part in parts if not is_ban(part)])
        self._mode = mode
        self._max_clusters = min(_MAX_JOINT_CLUSTERS, _MAX_JOINT_CELLS // hidden_state_count)
        self._in_json = isinstance(constraint, All) and constraint.has_json
        # Witnesses and counters allow any length up to the budget, so they need an end token.
        self._has_end_token = bool(shared.vocabulary.end_tokens)
        self._banned = None
        banned = [form for part in filter(is_ban, parts) for form in iterate_literals(part)]
        if self._has_end_token and sum(map(len, banned)) > MAX_EAGER_BAN_LETTERS:
            self._banned = Contains(*banned)
            lowered = set(map(str.lower, banned))
            parts = [_drop_banned_forms(part, lowered) for part in parts if not is_ban(part)]
        self._parts = parts
        self._builder = AutomatonBuilder(
            constraint, shared, prompt, mode in (Mode.EXACT, Mode.LITERAL)
        )

    def build_automaton(self, exact_length: int | None = None) -> TokenAutomaton:
        """Return the automaton; `exact_length` is the budget of a model that has no end token.

        Raises:
            TooLarge: if it is past the limits.
        """
        keywords = list(filter(is_keyword, self._parts))
        others = [part for part in self._parts if not is_keyword(part)]
        counted = self._choose_counted_parts(others, keywords)
        counters = {
            index: Counter(
                self._builder.get_counter(type(part), self._in_json), self._builder.get_bounds(part)
            )
            for index, part in counted.items()
        }
        base = self._build_base([part for part in others if part not in counted.values()], counters)
        first, *groups = self._group_keywords(keywords, base)
        factors = [self._multiply_keywords(first, base), *map(self._multiply_keywords, groups)]
        if self._mode is Mode.FIRST_MATCH:
            factors[0] = factors[0].close_everywhere()
        eager_count = len(factors) if self._is_eager(keywords, base, counters) else 1
        product, components = multiply_parts(factors[:eager_count], counters)
        product, components, spells_ban = self._find_spelled_bans(product, components)

        alphabet = self._builder.alphabet
        labellings = [product.classes, *(factor.classes for factor in factors[eager_count:])]
        if self._banned is not None:
            # A witness must be able to choose between continuing a word and starting another.
            labellings.append(alphabet.boundary_classes)
        classes = reduce(lambda left, right: intersect_classes(left, right)[2], labellings)
        routes = Routes(refine_for_routes(classes, alphabet), alphabet)
        automaton = build_token_automaton(
            product, components, factors, counters, routes, exact_length
        )
        bans = None
        if self._banned is not None:
            bans = BanAutomaton(self._builder.make_ban_scanner(self._banned, self._in_json), routes)
        close_from = 0
        if self._mode is Mode.NATURAL and SENTENCES in counters:
            close_from = counters[SENTENCES].bounds.high or UNREACHABLE_DISTANCE
        return replace(
            automaton,
            close_from=close_from,
            spells_ban=np.append(spells_ban, [False, False]),
            has_keywords=any(map(list_keywords, self._parts)),
            merges_into_eos=self._has_end_token and self._mode is not Mode.LITERAL,
            bans=bans,
        )

    def check_contradictions(self) -> None:
        """Raise `Unsatisfiable` if one part, or a pair of parts, can never hold."""
        for keyword in (part for part in self._parts if isinstance(part, Contains)):
            if self._banned is not None and all(map(self._banned.holds, keyword.forms)):
                raise Unsatisfiable(f"{abbreviate(keyword)} contradicts the list of banned words")
        parts = [(part, self._builder.build(part, self._in_json)) for part in self._parts]
        for index, (part, automaton) in enumerate(parts):
            if not np.any(automaton.verdicts):
                raise Unsatisfiable(f"no text that this model can write meets {abbreviate(part)}")
            for earlier, other in parts[:index]:
                # Two required keywords never conflict, nor do two bans.
                both_required = is_keyword(part) and isinstance(earlier, Contains)
                if both_required or (is_ban(part) and is_ban(earlier)):
                    continue
                if not np.any(intersect_all([automaton, other])[0].verdicts):
                    raise Unsatisfiable(f"{abbreviate(earlier)} contradicts {abbreviate(part)}")

    def _find_spelled_bans(
        self, product: Automaton, components: Array
    ) -> tuple[Automaton, Array, Array]:
        """Split the states by whether the text ends in a banned word, and return that flag too."""
        bans = list(filter(is_ban, self._parts))
        if not bans or self._mode in (Mode.EXACT, Mode.LITERAL):
            return product, components, np.zeros(len(product), bool)
        automaton = self._builder.build(All.of(*bans), self._in_json)
        observer = replace(automaton, verdicts=np.full(len(automaton), ACCEPT))
        product, pairs = intersect_all([product, observer])
        return product, components[pairs[:, 0]], automaton.verdicts[pairs[:, 1]] == REJECT

    def _choose_counted_parts(
        self, others: list[Constraint], keywords: list[Constraint]
    ) -> dict[int, Count]:
        """Return the parts that become counters. Small counts are expanded, and looked ahead on."""
        counts = {
            index: max(parts, key=lambda part: self._builder.get_bounds(part).max_index)
            for index, unit in ((WORDS, Words), (SENTENCES, Sentences))
            if (parts := [part for part in others if isinstance(part, unit)])
        }
        if not self._has_end_token or not counts:
            return {}
        limits = {i: self._builder.get_bounds(part).max_index - 1 for i, part in counts.items()}
        if all(limits[index] <= _MAX_EXPANDED_COUNTS[type(part)] for index, part in counts.items()):
            sizes = [self._builder.build(part, self._in_json).cluster_count for part in others]
            # The sentence phases are mostly implied by the word phases.
            base_size = (
                math.prod(sizes) // len(counts) ** 2 * (1 + (self._mode is Mode.FIRST_SENTENCE))
            )
            is_small = self._estimate_clusters(base_size, keywords) <= self._max_clusters
            if is_small and len(keywords) <= _MAX_GROUP_SIZE:
                return {}
        return {index: part for index, part in counts.items() if limits[index] > 1}

    def _build_base(self, parts: list[Constraint], counters: dict[int, Counter]) -> Automaton:
        """Return the automaton for the parts that are neither keywords nor counters."""
        builder = self._builder
        base = builder.build(All.of(*parts), self._in_json) if parts else builder.build_universal()
        if SENTENCES in counters or self._mode is Mode.FIRST_SENTENCE:
            close_from = None if self._mode in (Mode.EXACT, Mode.LITERAL) else 0
            sentence_ends = builder.get_counter(Sentences, self._in_json).expand(
                Bounds(), close_from
            )
            base = combine(base, sentence_ends, conjunction=True)
        return base

    def _estimate_clusters(self, base_size: int, keywords: list[Constraint]) -> float:
        """A keyword is missing or found, and at most one is partly written at a time."""
        sizes = [self._builder.build(part, self._in_json).cluster_count for part in keywords]
        partial_count = sum(max(0, size - 3) for size in sizes)
        return 2.0 ** len(keywords) * (base_size + partial_count / 2 * math.sqrt(base_size))

    def _is_eager(
        self, keywords: list[Constraint], base: Automaton, counters: dict[int, Counter]
    ) -> bool:
        """Return whether the product of all keywords and `base` is small enough to build."""
        if not self._has_end_token:
            return True
        partial_count = sum(len(self._builder.build(part, self._in_json)) - 2 for part in keywords)
        size = 2.0 ** len(keywords) * (len(base) + partial_count / 4 * math.sqrt(len(base)))
        if counters:
            inner_count = (
                min(c.bounds.max_index for c in counters.values()) if len(counters) > 1 else 0
            )
            size *= _COUNTER_COST + inner_count
        return len(keywords) <= MAX_EAGER_KEYWORDS and size <= _MAX_EAGER_STATES

    def _group_keywords(
        self, keywords: list[Constraint], base: Automaton
    ) -> list[list[Constraint]]:
        """Divide the keywords among the look-ahead's factors. The first group joins `base`.

        Keywords that begin with the same token stay together. Otherwise each group would count
        that token as its own progress, and it would be written over and over.
        """
        is_small = self._estimate_clusters(base.cluster_count, keywords) <= self._max_clusters
        if len(keywords) <= 1 or (is_small and len(keywords) <= _MAX_GROUP_SIZE):
            return [keywords]
        vocabulary = self._builder.alphabet.vocabulary
        by_first_token = defaultdict(list)
        for keyword in keywords:
            (word,) = list_keywords(keyword)
            by_first_token[vocabulary.split_canonically(" " + word)[:1] or word].append(keyword)
        # One keyword stays with `base`, so that the shortest path through it has room for words.
        first, *clusters = (
            cluster[start : start + _MAX_GROUP_SIZE]
            for cluster in sorted(by_first_token.values(), key=len)
            for start in range(0, len(cluster), _MAX_GROUP_SIZE)
        )
        groups: list[list[Constraint]] = []
        for cluster in clusters:
            if groups and len(groups[-1]) + len(cluster) <= _GROUP_SIZE:
                groups[-1] += cluster
            else:
                groups.append(cluster)
        return [first, *groups]

    def _multiply_keywords(self, keywords: list[Constraint], *others: Automaton) -> Automaton:
        """The product of distinct keywords is nearly minimal as it is."""
        automata = [self._builder.build(keyword, self._in_json) for keyword in keywords]
        return intersect_all([*automata, *others])[0]


def _drop_banned_forms(part: Constraint, banned: set[str]) -> Constraint:
    """Drop the alternatives that are banned: the search for a witness could stall on one."""
    if not isinstance(part, Contains):
        return part
    forms = [form for form in part.forms if form.lower() not in banned]
    return Contains(*forms, at_word=part.at_word) if 0 < len(forms) < len(part.forms) else part


def _check_counts(parts: list[Constraint]) -> None:
    """Work grows with the square of each count, so the limits on size would be reached late."""
    if len(parts) > MAX_CONJUNCTS:
        raise TooLarge(f"{len(parts):,} parts joined by & are past the limit of {MAX_CONJUNCTS}")
    if (count := sum(map(is_keyword, parts))) > MAX_UNORDERED_KEYWORDS:
        raise TooLarge(
            f"{count} unordered keywords are past the limit of {MAX_UNORDERED_KEYWORDS}; put them "
            "in order with InOrder, or generate several texts"
        )
    if (count := sum(1 for part in parts for _ in iterate_literals(part))) > MAX_KEYWORD_FORMS:
        raise TooLarge(
            f"{count:,} keywords and suffixes are past the limit of {MAX_KEYWORD_FORMS:,}"
        )

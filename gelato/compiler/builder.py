"""Builds the automaton over pieces for a constraint or any part of it."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cache, reduce
from threading import RLock

import numpy as np
from cachetools import LRUCache

from gelato.compiler.automata.alphabet import Alphabet, divide_into_regions
from gelato.compiler.automata.automaton import ACCEPT, REJECT, Automaton
from gelato.compiler.automata.count_scanners import (
    SentenceScanner,
    WordScanner,
    get_sentence_partition,
)
from gelato.compiler.automata.counters import INVALID, Bounds, CountAutomaton
from gelato.compiler.automata.escapes import JsonEscapeScanner
from gelato.compiler.automata.keyword_scanners import CanonicalKeywordScanner, KeywordScanner
from gelato.compiler.automata.operations import append_suffix, combine
from gelato.compiler.automata.scanners import Scanner, SuffixScanner
from gelato.compiler.regex.machine import compile_pattern
from gelato.constraints import (
    All,
    AnyOf,
    Constraint,
    Contains,
    Count,
    EndsWith,
    Format,
    Infill,
    InOrder,
    Not,
    Words,
)
from gelato.constraints.keywords import list_characters
from gelato.constraints.traversal import is_ban, is_keyword, iterate_literals
from gelato.errors import Unsatisfiable, UnsupportedConstraint
from gelato.limits import MAX_NEW_TOKENS
from gelato.tokenization.characters import Partition, list_case_variants
from gelato.tokenization.vocabulary import Vocabulary

_CACHED_ALPHABETS = 32


class SharedAutomata:
    """The alphabets and count automata that the constraints of one vocabulary share."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._lock = RLock()
        self._alphabets: LRUCache[Hashable, Alphabet] = LRUCache(_CACHED_ALPHABETS)
        self._counters: dict[tuple[type, bool, bool], tuple[Alphabet, CountAutomaton]] = {}

    def get_alphabet(self, characters: set[str], partitions: list[Partition]) -> Alphabet:
        """Return the alphabet for `divide_into_regions(characters, partitions)`."""
        multibyte = frozenset(character for character in characters if not character.isascii())
        key = multibyte, frozenset((x.starts.tobytes(), x.labels.tobytes()) for x in partitions)
        with self._lock:
            if key not in self._alphabets:
                regions = divide_into_regions(multibyte, partitions)
                # Patterns that differ only in ASCII have the same regions, and share a decoder.
                known = (each for each in self._alphabets.values() if each.has_regions(regions))
                self._alphabets[key] = next(known, None) or Alphabet(self.vocabulary, regions)
            return self._alphabets[key]

    def get_counter(
        self, unit: type, exact: bool, in_json: bool, alphabet: Alphabet
    ) -> CountAutomaton:
        """Return the automaton that counts `unit`, `Words` or `Sentences`, over `alphabet`."""
        key = unit, exact or unit is Words, in_json
        with self._lock:
            if key not in self._counters:
                self._counters[key] = self._build_counter(*key)
            coarser, counter = self._counters[key]
        classes = alphabet.translate_classes(counter.phases.classes, coarser)
        return replace(counter, phases=replace(counter.phases, classes=classes))

    def _build_counter(
        self, unit: type, exact: bool, in_json: bool
    ) -> tuple[Alphabet, CountAutomaton]:
        max_increment = self.vocabulary.max_words_per_token + 1
        scanner: Scanner
        if unit is Words:
            scanner = WordScanner(max_increment, reads_characters=in_json)
        else:
            scanner = SentenceScanner(max_increment, natural=not exact)
        if in_json:
            scanner = JsonEscapeScanner(scanner, INVALID)
        alphabet = self.get_alphabet(set(), [get_sentence_partition()])
        return alphabet, alphabet.lift_counter(scanner)


class AutomatonBuilder:
    """Builds automata for the parts of one constraint. All of them read one `alphabet`.

    Args:
        prompt: the text before; only its last character matters.
        exact: accept every text that meets the constraint. Otherwise accept only the natural ones:
            keywords in their usual spellings, and sentences on one line.
    """

    def __init__(
        self, constraint: Constraint, shared: SharedAutomata, prompt: str, exact: bool
    ) -> None:
        self._shared = shared
        self._vocabulary = shared.vocabulary
        self._prompt = prompt
        self._exact = exact
        self._max_count = MAX_NEW_TOKENS * shared.vocabulary.max_words_per_token
        self._compile_pattern = cache(compile_pattern)
        self._leaves: dict[tuple[Constraint, bool], Automaton] = {}
        self.alphabet = shared.get_alphabet(*self._list_distinctions(constraint, exact))

    def build(self, constraint: Constraint, in_json: bool) -> Automaton:
        """Return the minimal automaton for `constraint`.

        Args:
            in_json: keywords and counts apply to the text with JSON's escape sequences decoded.
        """
        if isinstance(constraint, All | AnyOf):
            conjunction = isinstance(constraint, All)
            in_json |= conjunction and constraint.has_json
            parts = (self.build(part, in_json) for part in _merge_keywords(constraint))
            return reduce(lambda left, right: combine(left, right, conjunction), parts)
        if (constraint, in_json) not in self._leaves:
            self._leaves[constraint, in_json] = self._build_leaf(constraint, in_json)
        return self._leaves[constraint, in_json]

    def build_universal(self) -> Automaton:
        """Return the automaton that accepts every text."""
        classes = np.zeros(len(self.alphabet.starts_with_space), np.int32)
        return Automaton.create(np.zeros((1, 1), np.int32), np.array([ACCEPT]), classes)

    def get_counter(self, unit: type, in_json: bool) -> CountAutomaton:
        """Return the automaton that counts `unit`, which is `Words` or `Sentences`."""
        return self._shared.get_counter(unit, self._exact, in_json, self.alphabet)

    def get_bounds(self, count: Count) -> Bounds:
        """Return the bounds of `count`, limited to what the largest budget can reach."""
        low = min(count.low, self._max_count + 1)
        return Bounds(low, None if count.high >= self._max_count else count.high)

    def make_ban_scanner(self, banned: Contains, in_json: bool) -> Scanner:
        """Return the scanner that accepts the texts that have a word of `banned`."""
        return self._make_keyword_scanner((banned,), negated=True, in_json=in_json)

    def _list_distinctions(
        self, constraint: Constraint, exact: bool
    ) -> tuple[set[str], list[Partition]]:
        """Return the characters, and the partitions, that the alphabet must distinguish."""
        characters: set[str] = set()
        partitions = []
        match constraint:
            case All(parts) | AnyOf(parts) | InOrder(items=parts):
                for part in parts:
                    part_characters, part_partitions = self._list_distinctions(part, exact)
                    characters |= part_characters
                    partitions += part_partitions
            case Not(part):
                return self._list_distinctions(part, exact=True)
            case Infill(suffix=suffix, gap=gap):
                characters, partitions = self._list_distinctions(gap, exact)
                characters.update(suffix)
            case EndsWith(suffixes=suffixes):
                characters.update(*suffixes)
            case Contains(forms=forms) if exact:
                spelled = set().union(*map(list_characters, forms))
                characters.update(*map(list_case_variants, spelled))
            case Contains(forms=forms):
                spelled = set().union(*(list_characters(x) for x in forms if not x.isascii()))
                characters.update(*map(list_case_variants, spelled))
            case Count():
                partitions.append(get_sentence_partition())
            case Format():
                pattern = constraint.get_pattern(exact)
                partitions.append(self._compile_pattern(pattern, constraint.flags).symbols)
        return characters, partitions

    def _build_leaf(self, constraint: Constraint, in_json: bool) -> Automaton:
        negated = isinstance(constraint, Not)
        leaf = constraint.part if isinstance(constraint, Not) else constraint
        # What is forbidden must be recognised however it is written.
        exact = self._exact or negated
        match leaf:
            case Format():
                table, verdicts, symbols = self._compile_pattern(
                    leaf.get_pattern(exact), leaf.flags
                )
                automaton = Automaton.create(table, verdicts ^ negated, np.arange(table.shape[1]))
                return self.alphabet.lift_pattern(automaton.minimize(), symbols)
            case Infill():
                pieces = self._vocabulary.split_exactly(leaf.suffix)
                ids = list(map(self.alphabet.list_piece_ids, pieces))
                if not ids or not all(ids):
                    raise Unsatisfiable(f"this model cannot write {leaf.suffix!r}")
                gap = self.build(leaf.gap, in_json=False)
                return append_suffix(
                    gap.forbid_space_after_close(self.alphabet.starts_with_space), ids
                )
            case Count():
                bounds = self.get_bounds(leaf)
                counter = self._shared.get_counter(type(leaf), exact, in_json, self.alphabet)
                return counter.expand(bounds, None if exact else bounds.high, negated)
            case EndsWith():
                return self.alphabet.lift_scanner(SuffixScanner(leaf.suffixes), negated)
            case Contains() | InOrder():
                items = leaf.items if isinstance(leaf, InOrder) else (leaf,)
                scanner = self._make_keyword_scanner(items, negated, in_json)
                return self.alphabet.lift_scanner(scanner, negated)
        raise UnsupportedConstraint(f"{type(leaf).__name__} cannot be compiled")

    def _make_keyword_scanner(
        self, items: tuple[Contains, ...], negated: bool, in_json: bool
    ) -> Scanner:
        exact = self._exact or negated
        for item in items:
            if not negated and (item.at_word or 0) > self._max_count:
                raise Unsatisfiable(f"{item!r} needs at least {MAX_NEW_TOKENS + 1} tokens")
        # A keyword's canonical split starts with a space, which a JSON string seldom does.
        if not exact and not in_json:
            return CanonicalKeywordScanner(items, self._prompt, self._vocabulary)
        scanner = KeywordScanner(items, self._prompt, negated, natural=not exact)
        return JsonEscapeScanner(scanner, ACCEPT if negated else REJECT) if in_json else scanner


def _merge_keywords(constraint: All | AnyOf) -> list[Constraint]:
    """Return the distinct parts, with `a | b` and `~a & ~b` on keywords as one search for both."""
    conjunction = isinstance(constraint, All)
    parts = list(dict.fromkeys(constraint.parts))
    is_merged = is_ban if conjunction else is_keyword
    forms = [form for part in parts if is_merged(part) for form in iterate_literals(part)]
    others = [part for part in parts if not is_merged(part)]
    return [*others, ~Contains(*forms) if conjunction else Contains(*forms)] if forms else others

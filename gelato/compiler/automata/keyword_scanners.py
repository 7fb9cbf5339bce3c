"""Scanners that find keywords."""

import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from gelato.compiler.automata.scanners import (
    Pattern,
    Scanner,
    Symbol,
    advance_patterns,
    count_words,
    expand_head,
)
from gelato.constraints import Contains
from gelato.constraints.keywords import WORD_KINDS, split_segments
from gelato.tokenization.characters import (
    LETTER,
    OTHER,
    SPACE,
    UNSPACED,
    WHITESPACE,
    get_kind,
    list_case_variants,
)
from gelato.tokenization.vocabulary import Vocabulary

# The last element of a pattern that must be followed by a word boundary.
_BOUNDARY = "word boundary"
_AT_BOUNDARY = frozenset([(_BOUNDARY,)])
_GAP = ""


class _Progress(NamedTuple):
    item: int
    partial_matches: frozenset[Pattern]  # what remains of each match under way
    previous: str  # LETTER if the last character continues a word, else SPACE or OTHER
    words: tuple[int, bool]


class KeywordScanner(Scanner):
    """Finds each item after the one before, in any case and under any split into tokens.

    Rare case variants, such as a dotless i for an i, count only towards a `banned` word.

    Args:
        prompt: the text before; only its last character matters.
        natural: find the items only as they are typed or composed, and between word boundaries
            even in a script that has no spaces.
    """

    reads_characters = True

    def __init__(
        self, items: tuple[Contains, ...], prompt: str, banned: bool, natural: bool = False
    ) -> None:
        self._items = items
        self._banned = banned
        self._natural = natural
        self._word_kinds = (*WORD_KINDS, UNSPACED) if natural else WORD_KINDS
        self._last_position = max(item.at_word or -1 for item in items)
        self.keys = {}
        # For each item, by its first key: the patterns that need no boundary on the left, and all.
        self._openings = [self._find_openings(item) for item in items]
        previous = LETTER if prompt and get_kind(prompt[-1]) in self._word_kinds else SPACE
        self.start = _Progress(0, frozenset(), previous, (0, False))

    def _find_openings(self, item: Contains) -> dict[str, tuple[set[Pattern], set[Pattern]]]:
        openings: dict[str, tuple[set[Pattern], set[Pattern]]] = defaultdict(lambda: (set(), set()))
        for form in item.forms:
            for pattern in self._list_patterns(form):
                unbounded, every = openings[pattern[0]]
                every.add(pattern)
                if get_kind(form[0]) not in self._word_kinds:
                    unbounded.add(pattern)
        return openings

    def _list_patterns(self, form: str) -> list[Pattern]:
        if self._natural:
            return [self._terminate(self._register(text), form) for text in _list_typed(form)]
        pattern: list[Any] = []
        for spellings in split_segments(form):
            alternatives = tuple(map(self._register, spellings))
            pattern += alternatives[0] if len(alternatives) == 1 else [alternatives]
        return expand_head(self._terminate(tuple(pattern), form))

    def _terminate(self, pattern: Pattern, form: str) -> Pattern:
        return (*pattern, _BOUNDARY) if get_kind(form[-1]) in self._word_kinds else pattern

    def _register(self, text: str) -> Pattern:
        """Give keys to the characters of `text` in every case, and return them."""
        for character in text.replace(" ", ""):
            variants = list_case_variants(character)
            if self._banned:
                self.keys |= dict.fromkeys(variants, variants[0])
            else:
                lower = character.lower()
                usual = {character, lower, character.upper()}.intersection(variants)
                self.keys |= {variant: lower for variant in usual if variant.lower() == lower}
        return tuple(self.keys.get(character, _GAP) for character in text)

    def get_unnamed_symbol(self, kind: str) -> Symbol:
        is_gap = self.reads_characters and kind in WHITESPACE
        return Symbol(_GAP, SPACE) if is_gap else Symbol(None, kind)

    def step(self, state: _Progress, symbol: Symbol) -> Hashable:
        item, partial_matches, previous, (count, in_word) = state
        if partial_matches & _AT_BOUNDARY and symbol.shape[0] not in self._word_kinds:
            item, partial_matches = item + 1, frozenset()
            if item == len(self._items):
                return None
        if partial_matches and not (symbol.key == _GAP and previous == SPACE):
            partial_matches = advance_patterns(partial_matches, symbol.key)
        spaced = symbol.shape[0] in WHITESPACE
        if symbol.key in self._openings[item]:
            position = self._items[item].at_word
            if position is None or position == self._get_word_number(count, in_word and not spaced):
                unbounded, every = self._openings[item][symbol.key]
                partial_matches |= advance_patterns(
                    every if spaced or previous != LETTER else unbounded, symbol.key
                )
        if () in partial_matches:
            item, partial_matches = item + 1, frozenset()
            if item == len(self._items):
                return None
        if symbol.shape[-1] in self._word_kinds:
            previous = LETTER
        else:
            previous = SPACE if symbol.key == _GAP else OTHER
        if self._last_position < 0:
            return _Progress(item, partial_matches, previous, state.words)
        words = count_words(count, in_word, symbol.shape, self._last_position + 1)
        return _Progress(item, partial_matches, previous, words)

    def get_fallback(self, state: _Progress) -> tuple[Hashable, Iterable[str]]:
        if following := {pattern[0] for pattern in state.partial_matches - _AT_BOUNDARY}:
            return state._replace(
                partial_matches=state.partial_matches & _AT_BOUNDARY
            ), following | {_GAP}
        return None, {_GAP}.union(*self._openings[state.item : state.item + 2])

    def get_representative(self, state: _Progress | None) -> Hashable:
        """Take a match that awaits its word boundary as found, and ignore the last character."""
        if state is None:
            return None
        if not state.partial_matches & _AT_BOUNDARY:
            return state._replace(previous=LETTER)
        if state.item + 1 == len(self._items):
            return None
        return _Progress(state.item + 1, frozenset(), LETTER, state.words)

    def _get_word_number(self, count: int, in_word: bool) -> int | None:
        return count if in_word else count + 1

    def get_verdict(self, state: _Progress | None) -> int:
        if state is None:
            return 1
        return int(
            state.item == len(self._items) - 1 and bool(state.partial_matches & _AT_BOUNDARY)
        )


class CanonicalKeywordScanner(KeywordScanner):
    """Finds the items only as the model usually writes them, which takes far fewer states.

    A form counts as typed or in lower case: after a space in the tokenizer's own split, and
    wherever it is a single token. At the start of the text it counts capitalised and without the
    space too. Elsewhere a capital would let "rain" be met by a title such as "Coffee Rain", so it
    counts only for words like "london", which are one token with it and several without.
    """

    reads_characters = False

    def __init__(self, items: tuple[Contains, ...], prompt: str, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        super().__init__(items, prompt, banned=False, natural=True)
        assert isinstance(self.start, _Progress)
        if self.start.previous != LETTER and items[0].at_word in (None, 1):
            patterns = []
            for form in items[0].forms:
                texts = [form, _capitalize(form)]
                splits = [
                    *map(vocabulary.split_canonically, texts),
                    *self._list_single_tokens(texts),
                ]
                patterns += self._register_splits(splits, form)
            self.start = self.start._replace(partial_matches=frozenset(patterns))

    def _list_patterns(self, form: str) -> list[Pattern]:
        lower = "".join(_change_case(character, character.lower()) for character in form)
        # In lower case, the period of "Dr. Lee" would end a sentence.
        texts = list(dict.fromkeys([*_list_typed(form), form if ". " in form else lower]))
        splits = [self._vocabulary.split_canonically(" " + text) for text in texts]
        if get_kind(form[0]) not in self._word_kinds:
            splits.append(self._vocabulary.split_canonically(form))
        if len(splits[0]) > 1:
            texts.append(_capitalize(form))
        return self._register_splits(splits + self._list_single_tokens(texts), form)

    def _list_single_tokens(self, texts: list[str]) -> list[Pattern]:
        pieces = (space + text for text in texts for space in ("", " "))
        return [(piece,) for piece in pieces if piece in self._vocabulary.piece_ids]

    def _register_splits(self, splits: list[Pattern], form: str) -> list[Pattern]:
        self.keys |= {piece: piece for split in splits for piece in split}
        return [self._terminate(split, form) for split in splits if split]

    def _get_word_number(self, count: int, in_word: bool) -> int | None:
        return None if in_word else count + 1


def _list_typed(form: str) -> list[str]:
    return list(dict.fromkeys([form, unicodedata.normalize("NFC", form)]))


def _capitalize(form: str) -> str:
    return _change_case(form[0], form[0].upper()) + form[1:]


def _change_case(character: str, other_case: str) -> str:
    """Return `other_case` only if it still matches: the capital of a sharp s is two letters."""
    return other_case if other_case in list_case_variants(character) else character

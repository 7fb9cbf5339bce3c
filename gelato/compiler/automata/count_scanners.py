"""Scanners that count words and sentences. They report increments, and keep no total."""

import string
import sys
from collections.abc import Hashable
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import numpy as np

from gelato.compiler.automata.automaton import ACCEPT, CLOSE, MAY_CLOSE, REJECT
from gelato.compiler.automata.scanners import Scanner, Symbol, count_words
from gelato.constraints.sentences import (
    ABBREVIATIONS,
    CLOSERS,
    FULL_WIDTH_TERMINATORS,
    STARTERS,
    TERMINATORS,
    TITLES,
    is_lower_case,
)
from gelato.tokenization.characters import (
    BREAK,
    LETTER_KINDS,
    MARK,
    WHITESPACE,
    Partition,
    list_cased_characters,
)


class WordScanner(Scanner):
    """Its state is the words counted in the current token, and whether a word is under way."""

    def __init__(self, max_increment: int, reads_characters: bool) -> None:
        self.start = 0, False
        self.keys = {}
        self.reads_characters = reads_characters
        self._max_increment = max_increment

    def step(self, state: tuple[int, bool], symbol: Symbol) -> Hashable:
        return count_words(*state, symbol.shape, self._max_increment)

    def get_verdict(self, state: tuple[int, bool]) -> int:
        return ACCEPT

    def end_token(self, state: tuple[int, bool]) -> tuple[Hashable, int, int]:
        return (0, state[1]), state[0], 0


class _Phase(Enum):
    BLANK = auto()  # only whitespace since the last sentence
    OPEN = auto()
    TERMINATED = auto()
    FULL_WIDTH = auto()  # after a full-width terminator
    CLOSED = auto()  # after a terminator and a closing quote or bracket
    CLOSED_GAP = auto()
    ABBREVIATED = auto()  # after an abbreviation's period
    ABBREVIATED_GAP = auto()
    NEXT_WORD = auto()  # in the word after that gap, which may be one of STARTERS


class _Role(Enum):
    TITLE = auto()
    ABBREVIATION = auto()
    STARTER = auto()
    UNKNOWN = auto()  # it may be a title or an abbreviation, split over tokens


type _Candidates = frozenset[tuple[str, _Role]]

_NO_CANDIDATES: _Candidates = frozenset()
_AT_BOUNDARY: _Candidates = frozenset(
    [(word, _Role.TITLE) for word in TITLES] + [(w, _Role.ABBREVIATION) for w in ABBREVIATIONS]
)
_AFTER_PERIOD = _AT_BOUNDARY | {(letter, _Role.ABBREVIATION) for letter in string.ascii_letters}
_AFTER_ABBREVIATION = _AT_BOUNDARY | {(word, _Role.STARTER) for word in STARTERS}
_ANY_SUFFIX: _Candidates = frozenset(
    (word[index:], _Role.UNKNOWN) for word, _ in _AT_BOUNDARY for index in range(1, len(word))
)
_DIGIT, _LOWER_CASE, _TERMINATOR, _FULL_WIDTH, _CLOSER = "0", "lower case", "!", "full width", '"'
_GAPS = _Phase.CLOSED_GAP, _Phase.ABBREVIATED_GAP
_NATURAL_VERDICTS = {
    _Phase.TERMINATED: CLOSE,
    _Phase.FULL_WIDTH: CLOSE,
    _Phase.CLOSED: MAY_CLOSE,
    _Phase.ABBREVIATED: MAY_CLOSE,
}


class _SentenceState(NamedTuple):
    increment: int = 0  # the sentences finished in the current token
    phase: _Phase = _Phase.BLANK
    has_letter: bool = False
    candidates: _Candidates = _AT_BOUNDARY  # the rest of each listed word that may be under way


@cache
def _get_sentence_keys() -> dict[str, str]:
    return {
        **dict.fromkeys(filter(is_lower_case, list_cased_characters()), _LOWER_CASE),
        **dict.fromkeys(string.digits, _DIGIT),
        **dict.fromkeys(TERMINATORS, _TERMINATOR),
        **dict.fromkeys(FULL_WIDTH_TERMINATORS, _FULL_WIDTH),
        **dict.fromkeys(CLOSERS, _CLOSER),
        **{character: character for character in string.ascii_letters + "."},
    }


@cache
def get_sentence_partition() -> Partition:
    """Return the characters that `SentenceScanner` distinguishes."""
    keys = _get_sentence_keys()
    labels = np.zeros(sys.maxunicode + 1, np.int8)
    labels[list(map(ord, keys))] = 1 + np.unique(list(keys.values()), return_inverse=True)[1]
    return Partition.from_labels(labels)


class SentenceScanner(Scanner):
    """Counts sentences by the rules of `gelato.constraints.sentences`. The state None rejects.

    Args:
        natural: accept only sentences that are on one line and have a letter before their first
            terminator, with whitespace between them and none after the last. Between tokens it
            then forgets how a word began, and rejects a period that it can no longer classify.
            That leaves about a dozen phases in place of a hundred.
    """

    reads_characters = True

    def __init__(self, max_increment: int, natural: bool) -> None:
        self.start = _SentenceState()
        self.keys = _get_sentence_keys()
        self._max_increment = max_increment
        self._natural = natural

    def step(self, state: _SentenceState, symbol: Symbol) -> Hashable:
        if self._ends_before(state, symbol):
            state = _SentenceState(min(state.increment + 1, self._max_increment))
        if symbol.shape in WHITESPACE:
            return self._read_whitespace(state, symbol.shape == BREAK)
        if symbol.shape in LETTER_KINDS or symbol.shape == MARK:
            return self._read_word_character(state, symbol)
        return self._read_punctuation(state, symbol.key)

    def _ends_before(self, state: _SentenceState, symbol: Symbol) -> bool:
        """Return whether `symbol` shows that a sentence has ended before it."""
        match state.phase:
            case _Phase.TERMINATED:
                return symbol.shape in WHITESPACE
            case _Phase.FULL_WIDTH:
                return symbol.key not in (".", _TERMINATOR, _FULL_WIDTH, _CLOSER)
            case _Phase.CLOSED_GAP if symbol.shape not in WHITESPACE:
                return symbol.key != _LOWER_CASE and symbol.key not in set(string.ascii_lowercase)
            case _Phase.CLOSED | _Phase.CLOSED_GAP | _Phase.ABBREVIATED | _Phase.ABBREVIATED_GAP:
                return symbol.shape == BREAK
        return False

    def _leave_word(self, state: _SentenceState, key: str | None) -> _SentenceState:
        """Return the state after the character `key` has ended the current word."""
        follows_end = ("", _Role.STARTER) in state.candidates and key != "."
        increment = min(state.increment + follows_end, self._max_increment)
        candidates = _AFTER_PERIOD if key == "." else _AT_BOUNDARY
        return _SentenceState(increment, _Phase.OPEN, state.has_letter, candidates)

    def _read_whitespace(self, state: _SentenceState, is_break: bool) -> _SentenceState | None:
        if state.phase is _Phase.BLANK or state.phase in _GAPS:
            return state
        if is_break:
            return (
                None if self._natural else self._leave_word(state, None)._replace(has_letter=False)
            )
        following = self._leave_word(state, None)
        if state.phase is _Phase.CLOSED:
            return following._replace(phase=_Phase.CLOSED_GAP)
        if state.phase is _Phase.ABBREVIATED:
            return following._replace(phase=_Phase.ABBREVIATED_GAP, candidates=_AFTER_ABBREVIATION)
        return following

    def _read_word_character(self, state: _SentenceState, symbol: Symbol) -> _SentenceState | None:
        # Omitting the space would join two sentences, and so evade an upper bound.
        starts_sentence = state.phase is _Phase.TERMINATED and (symbol.key or "").isupper()
        if self._natural and (starts_sentence or state.phase is _Phase.CLOSED):
            return None
        candidates = frozenset(
            (rest[1:], role) for rest, role in state.candidates if rest[:1] == symbol.key
        )
        may_start = any(role is _Role.STARTER for _, role in candidates)
        has_letter = state.has_letter or (symbol.shape != MARK and symbol.key != _DIGIT)
        phase = _Phase.NEXT_WORD if may_start else _Phase.OPEN
        return _SentenceState(state.increment, phase, has_letter, candidates)

    def _read_punctuation(self, state: _SentenceState, key: str | None) -> _SentenceState | None:
        following = self._leave_word(state, key)
        if state.phase is _Phase.FULL_WIDTH:
            return state
        if key == _CLOSER and state.phase in (_Phase.TERMINATED, _Phase.ABBREVIATED, _Phase.CLOSED):
            return following._replace(phase=_Phase.CLOSED)
        if key not in (".", _TERMINATOR, _FULL_WIDTH):
            return following
        roles = {role for rest, role in state.candidates if not rest and key == "."}
        if self._natural and (_Role.UNKNOWN in roles or not state.has_letter):
            return None
        if _Role.TITLE in roles or not state.has_letter:
            return following
        if key == _FULL_WIDTH:
            return following._replace(phase=_Phase.FULL_WIDTH)
        is_abbreviation = _Role.ABBREVIATION in roles
        return following._replace(
            phase=_Phase.ABBREVIATED if is_abbreviation else _Phase.TERMINATED
        )

    def get_verdict(self, state: _SentenceState | None) -> int:
        if state is None or state.phase in (_Phase.OPEN, _Phase.NEXT_WORD):
            return REJECT
        return _NATURAL_VERDICTS.get(state.phase, REJECT) if self._natural else ACCEPT

    def get_representative(self, state: _SentenceState | None) -> Hashable:
        """Ignore abbreviations, and treat all the ways to end a sentence alike."""
        if state is None or state.phase is _Phase.BLANK:
            return state
        if state.phase in (_Phase.OPEN, _Phase.NEXT_WORD):
            return state._replace(phase=_Phase.OPEN, candidates=_NO_CANDIDATES)
        if self._natural and state.phase is _Phase.ABBREVIATED:
            return state._replace(phase=_Phase.OPEN, candidates=_NO_CANDIDATES)
        return state._replace(phase=_Phase.TERMINATED, candidates=_AFTER_PERIOD)

    def end_token(self, state: _SentenceState | None) -> tuple[Hashable, int, int]:
        if state is None or (self._natural and state.phase in (*_GAPS, _Phase.NEXT_WORD)):
            return None, 0, 0
        candidates = state.candidates
        if self._natural and candidates not in (_NO_CANDIDATES, _AT_BOUNDARY, _AFTER_PERIOD):
            candidates = _ANY_SUFFIX | {candidate for candidate in candidates if not candidate[0]}
        is_pending = state.phase not in (_Phase.BLANK, _Phase.OPEN, _Phase.NEXT_WORD)
        return state._replace(increment=0, candidates=candidates), state.increment, is_pending

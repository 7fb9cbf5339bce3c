"""Scanners: small state machines that read text from left to right."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from gelato.tokenization.characters import LETTER_KINDS, WHITESPACE, get_shape

# Each element is a key, or a tuple of alternative sequences of keys.
type Pattern = tuple[Any, ...]


class Symbol(NamedTuple):
    """A character or a whole piece. `key` is None for those that no pattern names."""

    key: str | None
    shape: str


class Scanner(ABC):
    """Reads symbols. The state None has settled the outcome, and is never left.

    Attributes:
        keys: the strings that the scanner tells apart from others of their shape.
        reads_characters: whether those are characters anywhere in a piece, or whole pieces.
    """

    start: Hashable
    keys: dict[str, str]
    reads_characters = False

    @abstractmethod
    def step(self, state: Any, symbol: Symbol) -> Hashable: ...

    @abstractmethod
    def get_verdict(self, state: Any) -> int: ...

    def get_fallback(self, state: Any) -> tuple[Hashable, Iterable[str]]:
        """Return a simpler state that moves alike on all but some keys, and those keys.

        With None for that state, other keys count as the unnamed symbols of their shapes.
        """
        return None, set(self.keys.values())

    def get_representative(self, state: Any) -> Hashable:
        """Return the state that may stand for `state` in an approximate look-ahead."""
        return state

    def end_token(self, state: Any) -> tuple[Hashable, int, int]:
        """Return the state in which the next token starts, and two increments of the counter.

        The first is that of the token just read, and the second applies if the text ends here.
        """
        return state, 0, 0

    def get_symbol(self, text: str) -> Symbol:
        if text in self.keys:
            return Symbol(self.keys[text], get_shape(text))
        return self.get_unnamed_symbol(get_shape(text))

    def get_unnamed_symbol(self, kind: str) -> Symbol:
        return Symbol(None, kind)


def count_words(count: int, in_word: bool, kinds: str, cap: int) -> tuple[int, bool]:
    """Return `count`, at most `cap`, and `in_word` after characters of the given `kinds`."""
    for name in kinds:
        count += name in LETTER_KINDS and not in_word
        in_word = name in LETTER_KINDS or (in_word and name not in WHITESPACE)
    return min(count, cap), in_word


def expand_head(pattern: Pattern) -> list[Pattern]:
    """Return the patterns that start with a key and together match what `pattern` does."""
    if pattern and isinstance(pattern[0], tuple):
        return [alternative + pattern[1:] for alternative in pattern[0]]
    return [pattern]


def advance_patterns(patterns: Iterable[Pattern], key: str | None) -> frozenset[Pattern]:
    """Return what remains of the `patterns` that start with `key`."""
    remainders = (pattern[1:] for pattern in patterns if pattern[:1] == (key,))
    return frozenset(pattern for remainder in remainders for pattern in expand_head(remainder))


class SuffixScanner(Scanner):
    """Its state is what remains of each suffix that may have partial_matches."""

    reads_characters = True

    def __init__(self, suffixes: tuple[str, ...]) -> None:
        self.start = frozenset()
        self.keys = {character: character for suffix in suffixes for character in suffix}
        self._patterns = frozenset(map(tuple, suffixes))

    def step(self, state: frozenset[Pattern], symbol: Symbol) -> Hashable:
        return advance_patterns(state | self._patterns, symbol.key)

    def get_verdict(self, state: frozenset[Pattern]) -> int:
        return int(() in state)

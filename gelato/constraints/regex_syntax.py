"""The syntax tree of a regular expression. Groups are inlined, and each leaf has its own flags."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from gelato.limits import check_pattern_length

type Term = CharacterSet | Alternation | Repeat | Lookahead | Lookbehind | Anchor
type Terms = tuple[Term, ...]

WORD_BOUNDARY_PATTERN = r"(?<=\w)(?!\w)|(?<!\w)(?=\w)"
NEVER_PATTERN = "(?!)"


class CharacterSet(NamedTuple):
    r"""Matches one character.

    Attributes:
        flags: those of IGNORECASE, DOTALL and ASCII that apply.
        ranges: the first and the last code point of each range.
        categories: the letter of each class escape, such as "d" for `\d` and "W" for `\W`.
        is_negated: whether it matches the characters outside `ranges` and `categories`.
        is_dot: whether it is `.`, which has no ranges or categories.
    """

    flags: int
    ranges: tuple[tuple[int, int], ...] = ()
    categories: str = ""
    is_negated: bool = False
    is_dot: bool = False

    @property
    def literal(self) -> str | None:
        """The character, if the set is a single literal."""
        if len(self.ranges) != 1 or self.categories or self.is_negated:
            return None
        first, last = self.ranges[0]
        return chr(first) if first == last else None

    def compile_regex(self) -> re.Pattern[str]:
        """Return the set as a pattern of `re`, which then decides what its members are."""
        if self.is_dot:
            return re.compile(".", self.flags)
        members = [
            rf"\U{first:08x}" if first == last else rf"\U{first:08x}-\U{last:08x}"
            for first, last in self.ranges
        ]
        members += [rf"\{letter}" for letter in self.categories]
        return re.compile(f"[{'^' * self.is_negated}{''.join(members)}]", self.flags)


@dataclass(frozen=True, slots=True)
class Alternation:
    """Matches any of `branches`; with no branches, it never matches."""

    branches: tuple[Terms, ...]


@dataclass(frozen=True, slots=True)
class Repeat:
    """Matches `body` from `min_count` to `max_count` times; None is no upper bound."""

    body: Terms
    min_count: int
    max_count: int | None


@dataclass(frozen=True, slots=True)
class Lookahead:
    """`(?=body)`, or `(?!body)` unless `is_positive`."""

    body: Terms
    is_positive: bool


@dataclass(frozen=True, slots=True)
class Lookbehind:
    """`(?<=characters)`, or `(?<!characters)` unless `is_positive`."""

    characters: CharacterSet
    is_positive: bool


class AnchorKind(Enum):
    TEXT_START = auto()  # \A, or ^ without MULTILINE
    TEXT_END = auto()  # \Z
    DOLLAR = auto()  # $ without MULTILINE, whose meaning depends on the dialect
    LINE_START = auto()
    LINE_END = auto()
    WORD_BOUNDARY = auto()


@dataclass(frozen=True, slots=True)
class Anchor:
    """Matches at a position; `flags` are as in `CharacterSet`."""

    kind: AnchorKind
    flags: int


def collect_patterns(patterns: Iterable[str]) -> list[str]:
    """Return `patterns`, the lazily built parts of one pattern, as a list.

    Raises:
        TooLarge: as soon as their total length is past the limit.
    """
    collected = []
    length = 0
    for pattern in patterns:
        length += len(pattern)
        check_pattern_length(length)
        collected.append(pattern)
    return collected

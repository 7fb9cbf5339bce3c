"""Constraints on the keywords and the suffix of a text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gelato.constraints.base import Constraint
from gelato.constraints.counts import find_words
from gelato.constraints.inflection import list_inflections
from gelato.constraints.keywords import find_matches
from gelato.errors import InvalidConstraint, TooLarge
from gelato.limits import MAX_LITERAL_LENGTH
from pc_core.checks import validate_integer


@dataclass(init=False, unsafe_hash=True)
class Contains(Constraint):
    """The text has at least one of these words or phrases, as whole words, in any case.

    >>> Contains("cat").holds("The Cat."), Contains("cat").holds("A catwalk.")
    (True, False)

    Args:
        words: the alternatives.
        inflect: accept English inflections too: "drive" allows "drove" and "driving".
        at_word: the match starts in this word of the continuation, counted from 1.

    Raises:
        InvalidConstraint: if there is no word, or one is blank or not a string.
        InvalidArgument: if `at_word` is not a positive integer.
        TooLarge: if a word is too long.
    """

    decodes_escapes = True
    words: tuple[str, ...]
    inflect: bool
    at_word: int | None

    def __init__(self, *words: str, inflect: bool = False, at_word: int | None = None) -> None:
        self.words = tuple(" ".join(word.split()) for word in validate_literals("Contains", words))
        if not all(self.words):
            raise InvalidConstraint("Contains was given a blank word")
        self.inflect = bool(inflect)
        self.at_word = None if at_word is None else validate_integer("at_word", at_word, minimum=1)
        if at_word is not None and not all(re.match(r"\S*[^\W_]", word) for word in self.words):
            raise InvalidConstraint("at_word needs a word that has a letter or a digit")

    def __repr__(self) -> str:
        options = ["inflect=True"] * self.inflect + [f"at_word={self.at_word}"] * bool(self.at_word)
        return f"Contains({', '.join([*map(repr, self.words), *options])})"

    def to_dict(self) -> dict[str, Any]:
        options = {"inflect": self.inflect, "at_word": self.at_word}
        return {"type": "contains", "words": list(self.words), **options}

    @cached_property
    def forms(self) -> tuple[str, ...]:
        """Every word or phrase that counts as a match."""
        groups = (list_inflections(word) if self.inflect else [word] for word in self.words)
        return tuple(dict.fromkeys(form for group in groups for form in group))

    def holds(self, text: str, prompt: str = "") -> bool:
        return self.find_earliest_end(text, prompt, 0) is not None

    def find_earliest_end(self, text: str, prompt: str, start: int) -> int | None:
        """Return the smallest end index of a match in `text` from index `start` on, or None.

        `text` and `prompt` are as in `holds`.
        """
        stop = len(text)
        if self.at_word is not None:
            words = find_words(text)
            if len(words) < self.at_word:
                return None
            word = words[self.at_word - 1]
            start = max(start, word.start())
            stop = word.end()
        matches = (next(find_matches(form, text, prompt, start), None) for form in self.forms)
        ends = (match.end() for match in matches if match and match.start() < stop)
        return min(ends, default=None)


@dataclass(init=False, unsafe_hash=True)
class InOrder(Constraint):
    """The text has each item after the one before, with anything between them.

    >>> InOrder("dog", ["cat", "kitten"]).holds("The dog saw a kitten.")
    True

    Args:
        items: each is a word or phrase, a list of alternatives, or a `Contains`.
        inflect: as in `Contains`, for the items that are not a `Contains` already.

    Raises:
        InvalidConstraint: if there is no item, or one is malformed.
        TooLarge: if a word is too long.
    """

    decodes_escapes = True
    items: tuple[Contains, ...]

    def __init__(self, *items: str | Sequence[str] | Contains, inflect: bool = False) -> None:
        if not items:
            raise InvalidConstraint("InOrder needs at least one word")
        if len(items) == 1 and isinstance(items[0], list | tuple) and len(items[0]) > 1:
            raise InvalidConstraint("InOrder takes its words one by one: write InOrder(*words)")
        self.items = tuple(_convert_to_contains(item, inflect) for item in items)

    def __repr__(self) -> str:
        arguments = (
            item.words[0] if item == Contains(item.words[0]) else item for item in self.items
        )
        return f"InOrder({', '.join(map(repr, arguments))})"

    def to_dict(self) -> dict[str, Any]:
        return {"type": "in_order", "items": [item.to_dict() for item in self.items]}

    def holds(self, text: str, prompt: str = "") -> bool:
        position = 0
        for item in self.items:
            end = item.find_earliest_end(text, prompt, position)
            if end is None:
                return False
            position = end
        return True


def _convert_to_contains(item: Any, inflect: bool) -> Contains:
    if isinstance(item, Constraint) and isinstance(item.source, Contains):
        return item.source
    words = item if isinstance(item, list | tuple) else [item]
    return Contains(*words, inflect=inflect)


@dataclass(init=False, unsafe_hash=True)
class EndsWith(Constraint):
    """The text ends with one of `suffixes`, character for character.

    Raises:
        InvalidConstraint: if there is no suffix, or one is empty or not a string.
        TooLarge: if one is too long.
    """

    suffixes: tuple[str, ...]

    def __init__(self, *suffixes: str) -> None:
        self.suffixes = validate_literals("EndsWith", suffixes)

    def __repr__(self) -> str:
        return f"EndsWith({', '.join(map(repr, self.suffixes))})"

    def to_dict(self) -> dict[str, Any]:
        return {"type": "ends_with", "suffixes": list(self.suffixes)}

    def holds(self, text: str, prompt: str = "") -> bool:
        return text.endswith(self.suffixes)


def validate_literals(name: str, strings: tuple[Any, ...]) -> tuple[str, ...]:
    """Return `strings`, the arguments of the constraint class `name`, if they are valid text.

    Raises:
        InvalidConstraint: if there is none, or one is empty, not a string, or wrongly decoded.
        TooLarge: if one is longer than MAX_LITERAL_LENGTH.
    """
    if not strings:
        raise InvalidConstraint(f"{name} needs at least one string")
    for string in strings:
        if not isinstance(string, str):
            raise InvalidConstraint(
                f"{name} takes strings one by one, not a {type(string).__name__}"
            )
        if not string:
            raise InvalidConstraint(f"{name} was given an empty string")
        if len(string) > MAX_LITERAL_LENGTH:
            raise TooLarge(f"a string in {name} is over {MAX_LITERAL_LENGTH:,} characters long")
        if re.search("[\ud800-\udfff\ufffd]", string):
            raise InvalidConstraint(
                f"{string!r} has a surrogate or U+FFFD; check the text's encoding"
            )
    return strings

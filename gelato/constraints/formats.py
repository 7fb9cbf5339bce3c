"""Constraints on the form of the whole text: regular expressions, templates and JSON."""

import json
import re
import reprlib
from abc import abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gelato.constraints.base import Constraint
from gelato.constraints.lexical import validate_literals
from gelato.constraints.regex_parser import compile_regex, parse_regex
from gelato.errors import InvalidConstraint, UnsupportedConstraint
from pc_core.checks import validate_integer

BLANK = re.compile("_{3,}")
_ANY_WORD = r"\S+"
_PLAIN_WORD = r"(?:[^\s.!?_]|\.(?=[0-9]))+"


class Format(Constraint):
    """A constraint that a regular expression enforces."""

    flags = 0

    @abstractmethod
    def get_pattern(self, exact: bool) -> str:
        """Return the pattern for the texts that may be generated.

        Args:
            exact: match all of them. Otherwise match only the natural ones, such as a template's
                blank with no sentence end inside it.
        """

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return compile_regex(self.get_pattern(exact=True), self.flags)

    def holds(self, text: str, prompt: str = "") -> bool:
        return self._regex.fullmatch(text) is not None


@dataclass(init=False, unsafe_hash=True)
class Regex(Format):
    r"""The whole text matches the pattern, by the rules of `re.fullmatch`.

    >>> Regex(r"\d{3}-\d{4}").holds("555-0199")
    True

    Args:
        pattern: a string, or a compiled pattern, whose flags are added to `flags`.
        flags: any of ASCII, DOTALL, IGNORECASE, MULTILINE, UNICODE and VERBOSE of `re`.

    Raises:
        InvalidConstraint: if `pattern` is malformed, or `flags` has another bit.
        UnsupportedConstraint: if a feature, such as a back-reference, cannot be enforced.
        TooLarge: if `pattern` is past the limits.
    """

    pattern: str
    flags: int

    def __init__(self, pattern: str | re.Pattern[str], flags: int = 0) -> None:
        if not isinstance(flags, int):
            raise InvalidConstraint(f"flags has type {type(flags).__name__}; expected int")
        if isinstance(pattern, re.Pattern):
            flags |= pattern.flags & ~re.UNICODE
            pattern = pattern.pattern
        if not isinstance(pattern, str):
            raise InvalidConstraint(f"Regex takes a string, not a {type(pattern).__name__}")
        self.pattern = pattern
        self.flags = int(flags)
        parse_regex(pattern, self.flags)

    def __repr__(self) -> str:
        return f"Regex({self.pattern!r}{f', {re.RegexFlag(self.flags)!r}' if self.flags else ''})"

    def to_dict(self) -> dict[str, Any]:
        return {"type": "regex", "pattern": self.pattern, "flags": self.flags}

    def get_pattern(self, exact: bool) -> str:
        return self.pattern


@dataclass(init=False, unsafe_hash=True)
class Template(Format):
    """The text is this one, with each blank of three or more underscores filled by words.

    >>> Template("The ___ chased the ___.").holds("The old dog chased the ball.")
    True

    Args:
        text: the template, with at least one blank.
        words: how many words fill each blank, as a number or a range; by default one or more.

    Raises:
        InvalidConstraint: if `text` has no blank, or `words` is a sequence but not a pair.
        InvalidArgument: unless the bounds in `words` are ascending positive integers.
        TooLarge: if the text between two blanks is too long.
    """

    text: str
    words: tuple[int, int] | None

    def __init__(self, text: str, words: int | tuple[int, int] | None = None) -> None:
        if not isinstance(text, str) or not BLANK.search(text):
            raise InvalidConstraint(
                f"a template needs a blank, written as ___, and {reprlib.repr(text)} has none"
            )
        for part in filter(None, BLANK.split(text)):
            validate_literals("Template", (part,))
        self.text = text
        self.words = None if words is None else _validate_word_range(words)

    def __repr__(self) -> str:
        return f"Template({self.text!r}{f', words={self.words}' if self.words else ''})"

    def to_dict(self) -> dict[str, Any]:
        return {"type": "template", "text": self.text, "words": self.words and list(self.words)}

    def get_pattern(self, exact: bool) -> str:
        prefix, *literals = BLANK.split(self.text)
        return re.escape(prefix) + "".join(
            self._get_blank_pattern(literal, exact) + re.escape(literal) for literal in literals
        )

    def _get_blank_pattern(self, next_literal: str, exact: bool) -> str:
        quantifier = f"{{{self.words[0] - 1},{self.words[1] - 1}}}" if self.words else "*"
        if exact:
            return rf"{_ANY_WORD}(?:[^\S\n]+{_ANY_WORD}){quantifier}"
        pattern = rf"(?=[$(\"]?\w){_PLAIN_WORD}(?: {_PLAIN_WORD}){quantifier}"
        may_end_sentence = not (next_literal[:1].strip() or next_literal.lstrip(" ")[:1].islower())
        return pattern + "[.!?]?" if may_end_sentence else pattern


def _validate_word_range(words: Any) -> tuple[int, int]:
    bounds = words if isinstance(words, tuple | list) else (words, words)
    if len(bounds) != 2:
        raise InvalidConstraint(f"words has {len(bounds)} items; expected a number or a pair")
    low = validate_integer("the count of words", bounds[0], minimum=1)
    return low, validate_integer("the upper bound of words", bounds[1], minimum=low)


@dataclass(init=False, unsafe_hash=True)
class Json(Format):
    """The text is one JSON value that is valid under the schema.

    >>> Json({"type": "array", "items": {"type": "integer"}}).holds("[1, 2]")
    True

    Args:
        schema: a dict, its JSON text, or a pydantic model.

    Attributes:
        schema: the schema as a dict, without references or annotations.

    Raises:
        InvalidConstraint: if `schema` is malformed.
        UnsupportedConstraint: if a feature, such as recursion, cannot be enforced.
        TooLarge: if `schema`, or the pattern built from it, is past the limits.
    """

    # Unlike the dict, its text is hashable, and compares the order of members.
    _schema_text: str
    schema: dict[str, Any] = field(compare=False)

    def __init__(self, schema: Any) -> None:
        # Their libraries are slow to import, and most programs need neither.
        from gelato.constraints.json_schema.loading import load_schema
        from gelato.constraints.json_schema.translation import translate_schema

        self.schema = load_schema(schema)
        self._schema_text = json.dumps(self.schema, ensure_ascii=False)
        self._pattern = translate_schema(self.schema)

    def __repr__(self) -> str:
        return f"Json({self._schema_text})"

    def to_dict(self) -> dict[str, Any]:
        return {"type": "json", "schema": json.loads(self._schema_text)}

    @property
    def has_json(self) -> bool:
        return True

    def __invert__(self) -> Constraint:
        raise UnsupportedConstraint("the negation of Json cannot be enforced")

    def get_pattern(self, exact: bool) -> str:
        return self._pattern

    def holds(self, text: str, prompt: str = "") -> bool:
        from gelato.constraints.json_schema.validation import create_validator, load_json

        try:
            return create_validator(self.schema).is_valid(load_json(text))
        except (ValueError, RecursionError):
            return False


@dataclass(init=False, unsafe_hash=True)
class Infill(Constraint):
    """The text is a gap and then `suffix`.

    >>> Infill(" and left.", Regex(" [a-z]+")).holds(" smiled and left.")
    True

    Args:
        suffix: the text after the gap.
        gap: what the gap alone must meet; by default it is one line with a letter or a digit.

    Raises:
        InvalidConstraint: if `suffix` is empty or not a string, or `gap` is not a constraint.
        TooLarge: if `suffix` is too long.
    """

    suffix: str
    gap: Constraint

    def __init__(self, suffix: str, gap: Constraint | None = None) -> None:
        if not isinstance(gap, Constraint | None):
            raise InvalidConstraint(f"the gap takes a constraint, such as Words(3), not {gap!r}")
        (self.suffix,) = validate_literals("Infill", (suffix,))
        self.gap = Regex(r".*[^\W_].*") if gap is None else gap.source

    def __repr__(self) -> str:
        return f"Infill({self.suffix!r}, {self.gap!r})"

    def to_dict(self) -> dict[str, Any]:
        return {"type": "infill", "suffix": self.suffix, "gap": self.gap.to_dict()}

    def __invert__(self) -> Constraint:
        raise UnsupportedConstraint("the negation of Infill cannot be enforced")

    def holds(self, text: str, prompt: str = "") -> bool:
        return text.endswith(self.suffix) and self.gap.holds(text[: -len(self.suffix)], prompt)

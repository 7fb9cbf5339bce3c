"""Constraints on the number of words or sentences."""

import re
from dataclasses import dataclass
from typing import Any

from gelato.constraints.base import Constraint
from gelato.constraints.sentences import split_sentences
from pc_core.checks import validate_integer


def find_words(text: str) -> list[re.Match[str]]:
    """Return the runs of characters between whitespace that have a letter or a digit."""
    return [run for run in re.finditer(r"\S+", text) if any(map(str.isalnum, run[0]))]


@dataclass(init=False, unsafe_hash=True)
class Count(Constraint):
    """Bounds on a count.

    Args:
        low: the smallest count allowed.
        high: the largest; by default `low`.

    Raises:
        InvalidArgument: unless 0 <= `low` <= `high` are integers.
    """

    decodes_escapes = True
    low: int
    high: int

    def __init__(self, low: int, high: int | None = None) -> None:
        name = type(self).__name__
        self.low = validate_integer(f"the count of {name}", low, minimum=0)
        self.high = validate_integer(
            f"the upper bound of {name}", low if high is None else high, minimum=self.low
        )

    def __repr__(self) -> str:
        bounds = self.low if self.low == self.high else f"{self.low}, {self.high}"
        return f"{type(self).__name__}({bounds})"

    def to_dict(self) -> dict[str, Any]:
        return {"type": type(self).__name__.lower(), "low": self.low, "high": self.high}


class Words(Count):
    """The text has exactly `low` words, or from `low` to `high`.

    A word is a run of characters between whitespace that has a letter or a digit. The arguments and
    errors are those of `Count`.
    """

    def holds(self, text: str, prompt: str = "") -> bool:
        return self.low <= len(find_words(text)) <= self.high


class Sentences(Count):
    """The text is exactly `low` finished sentences, or from `low` to `high`.

    A sentence ends at `.`, `!` or `?`, with any closing quotes, before whitespace or the end. The
    periods in "Mr. Lee", "the U.S. economy" and "3.14" end none. The arguments and errors are those
    of `Count`.
    """

    def holds(self, text: str, prompt: str = "") -> bool:
        sentences, remainder = split_sentences(text)
        return self.low <= len(sentences) <= self.high and not remainder.strip()

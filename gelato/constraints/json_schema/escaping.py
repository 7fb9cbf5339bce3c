r"""Translates a pattern on a string's value into a pattern on its JSON text, escapes included.

A look-behind sees one character of the text, and the last character of `\"` or `\n` looks like the
opening quote or a letter. So matching an escape consumes only its backslash, and the following
term consumes the remainder. Between two characters of the value, the previous character of the text
is then the opening quote, a backslash for an escape, or the unescaped character itself.
"""

import json
import re
from collections.abc import Iterable
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from gelato.constraints.json_schema.dialects import Dialect, compute_mask
from gelato.constraints.json_schema.ecma_syntax import parse_ecma_pattern
from gelato.constraints.regex_parser import parse_regex
from gelato.constraints.regex_syntax import (
    NEVER_PATTERN,
    WORD_BOUNDARY_PATTERN,
    Alternation,
    Anchor,
    AnchorKind,
    CharacterSet,
    Lookahead,
    Lookbehind,
    Repeat,
    Term,
    Terms,
    collect_patterns,
)

# The remainder, or the text after the backslash, of each character's standard escape sequence.
_ESCAPES = {
    character: json.dumps(character)[2:-1] for character in [*map(chr, range(0x20)), '"', "\\"]
} | {"/": "/"}
_ALWAYS_ESCAPED = [ord(character) for character in _ESCAPES if character != "/"]
_UNESCAPED = r'[^"\\\x00-\x1f]'
_SHORT_REMAINDER = r'["\\/bfnrt]'
_ANY_REMAINDER = rf"(?:{_SHORT_REMAINDER}|u00(?:0[0-7bef]|1[0-9a-f]))"
_SKIP_REMAINDER = rf"(?:(?<!\\)|(?<=\\){_ANY_REMAINDER})"
_ANY_CHARACTER = rf"(?:{_UNESCAPED}|\\{_ANY_REMAINDER})"
_START = '(?<=")'
_END = f'(?={_SKIP_REMAINDER}")'
_END_OR_FINAL_NEWLINE = rf'(?={_SKIP_REMAINDER}(?:\\n)?")'
_ANCHOR_PATTERNS = {
    AnchorKind.WORD_BOUNDARY: WORD_BOUNDARY_PATTERN,
    AnchorKind.LINE_START: "(?-s:(?<!.))",
    AnchorKind.LINE_END: "(?-s:(?!.))",
}


class _EncodedSet(NamedTuple):
    r"""A character set, as patterns on JSON text.

    Attributes:
        unescaped: matches the members that need no escape sequence.
        remainders: matches the remainders of the members' escape sequences; may be empty.
        needs_control_escapes: whether every member is written as `\u00XX`.
    """

    unescaped: str
    remainders: str = ""
    needs_control_escapes: bool = False


class PatternEncoder:
    """Builds look-aheads that test a JSON string from just after its opening quote.

    Args:
        dialects: a string passes only if it matches in every one of them.
    """

    def __init__(self, dialects: Iterable[Dialect]) -> None:
        self._dialects = tuple(dialects)
        self._needs_control_escapes = False

    @property
    def character_pattern(self) -> str:
        r"""One character of a string. `\u00XX` costs states, so it is included only if needed."""
        if self._needs_control_escapes:
            return _ANY_CHARACTER
        return rf"(?:{_UNESCAPED}|\\{_SHORT_REMAINDER})"

    def encode_search(self, pattern: str) -> str:
        """Return a look-ahead for the strings whose value contains a match of `pattern`.

        Raises:
            InvalidConstraint, UnsupportedConstraint, TooLarge: as `parse_ecma_pattern` does.
        """
        encoded = self._encode_terms(parse_ecma_pattern(pattern), is_positive=True)
        if encoded.startswith(_START):
            return f"(?={encoded})"
        return rf"(?=(?:{_SKIP_REMAINDER}(?:{_UNESCAPED}|\\))*{encoded})"

    def _encode_terms(self, terms: Terms, is_positive: bool) -> str:
        """`is_positive` is False inside an odd number of negative assertions."""
        return "".join(collect_patterns(self._encode_term(term, is_positive) for term in terms))

    def _encode_term(self, term: Term, is_positive: bool) -> str:
        match term:
            case CharacterSet():
                unescaped, remainders, _ = self._encode_set(term, is_positive)
                escaped = rf"|\\(?={remainders})" if remainders else ""
                return f"{_SKIP_REMAINDER}(?:{unescaped}{escaped})"
            case Alternation(branches):
                encoded = collect_patterns(
                    self._encode_terms(branch, is_positive) for branch in branches
                )
                return f"(?:{'|'.join(encoded)})" if branches else NEVER_PATTERN
            case Repeat(body, min_count, max_count):
                bounds = f"{min_count},{'' if max_count is None else max_count}"
                return f"(?:{self._encode_terms(body, is_positive)}){{{bounds}}}"
            case Anchor():
                return self._encode_anchor(term, is_positive)
        return self._encode_assertion(term, is_positive)

    def _encode_assertion(self, assertion: Lookahead | Lookbehind, is_positive: bool) -> str:
        is_body_positive = is_positive == assertion.is_positive
        if isinstance(assertion, Lookahead):
            condition = self._encode_terms(assertion.body, is_body_positive)
        else:
            unescaped, remainders, _ = self._encode_set(assertion.characters, is_body_positive)
            escaped = rf"|(?<=\\)(?={remainders})" if remainders else ""
            condition = f"(?<={unescaped}){escaped}"
        return f"(?={condition})" if assertion.is_positive else f"(?!{condition})"

    def _encode_anchor(self, anchor: Anchor, is_positive: bool) -> str:
        if anchor.kind in _ANCHOR_PATTERNS:
            terms = parse_regex(_ANCHOR_PATTERNS[anchor.kind], anchor.flags)
            return self._encode_terms(terms, is_positive)
        if anchor.kind is AnchorKind.TEXT_START:
            return _START
        allows_newline = any(dialect.dollar_allows_newline for dialect in self._dialects)
        if anchor.kind is AnchorKind.DOLLAR and allows_newline and not is_positive:
            return _END_OR_FINAL_NEWLINE
        return _END

    def _encode_set(self, characters: CharacterSet, is_positive: bool) -> _EncodedSet:
        encoded = _encode_character_set(characters, self._dialects, is_positive)
        self._needs_control_escapes |= is_positive and encoded.needs_control_escapes
        return encoded


@lru_cache(maxsize=1024)
def _encode_character_set(
    characters: CharacterSet, dialects: tuple[Dialect, ...], is_positive: bool
) -> _EncodedSet:
    """Encode the intersection over `dialects`, or unless `is_positive` their union."""
    literal = characters.literal
    if literal and literal not in _ESCAPES and not characters.flags & re.IGNORECASE:
        return _EncodedSet(re.escape(literal))
    masks = (compute_mask(characters, dialect) for dialect in dialects)
    mask = reduce(np.logical_and if is_positive else np.logical_or, masks)
    remainders = [text for character, text in _ESCAPES.items() if mask[ord(character)]]
    mask[_ALWAYS_ESCAPED] = False
    ranges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()
    needs_control_escapes = not ranges and min(map(len, remainders), default=0) > 1
    return _EncodedSet(_format_class(ranges), _format_remainders(remainders), needs_control_escapes)


def _format_class(ranges: list[list[int]]) -> str:
    """Each of `ranges` is a start and an exclusive stop."""
    members = (f"{re.escape(chr(start))}-{re.escape(chr(stop - 1))}" for start, stop in ranges)
    return f"[{''.join(members)}]" if ranges else r"[^\x00-\U0010ffff]"


def _format_remainders(remainders: list[str]) -> str:
    """Group `remainders` by all but their last character, to keep the pattern short."""
    endings: dict[str, str] = {}
    for remainder in remainders:
        endings[remainder[:-1]] = endings.get(remainder[:-1], "") + re.escape(remainder[-1])
    return "|".join(f"{prefix}[{characters}]" for prefix, characters in endings.items())

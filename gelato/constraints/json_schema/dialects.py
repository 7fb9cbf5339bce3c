r"""The code points that a character set matches, in each regular expression dialect.

JSON Schema specifies ECMA-262. pydantic validates with Rust's regex crate, and the jsonschema
package with Python's `re`; both have Unicode `\d` and `\w`.
"""

import re
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import regex  # type: ignore[import-untyped]
from numpy.typing import NDArray

from gelato.constraints.regex_syntax import CharacterSet
from gelato.tokenization.characters import decode_code_points, list_cased_characters

# One boolean for each code point.
type CodePointMask = NDArray[np.bool_]

CODE_POINT_COUNT = sys.maxunicode + 1


class Dialect(NamedTuple):
    r"""The semantics that differ between dialects.

    Attributes:
        engine: the module that evaluates `digit`, `word` and `space`.
        digit, word, space: the character classes for `\d`, `\w` and `\s`.
        line_terminators: the characters that `.` does not match.
        fold_case: maps the characters that are equal under `(?i)` to one key.
        dollar_allows_newline: whether `$` also matches before a final newline.
    """

    engine: Any
    digit: str
    word: str
    space: str
    line_terminators: str
    fold_case: Callable[[str], str]
    dollar_allows_newline: bool = False


def _fold_python_case(character: str) -> str:
    return "i" if character in "\u0130\u0131" else character.casefold()


def _fold_ascii_case(character: str) -> str:
    return character.lower() if character.isascii() else character


_ECMA_SPACE = r"[\t-\r\p{Zs}\u2028\u2029\ufeff]"
ECMA = Dialect(regex, "[0-9]", "[A-Za-z0-9_]", _ECMA_SPACE, "\n\r\u2028\u2029", str.casefold)
RUST = Dialect(regex, r"\d", r"\w", r"\p{White_Space}", "\n", str.casefold)
PYTHON = Dialect(re, r"\d", r"\w", r"\s", "\n", _fold_python_case, dollar_allows_newline=True)
_PYTHON_ASCII = Dialect(re, r"(?a:\d)", r"(?a:\w)", r"(?a:\s)", "\n", _fold_ascii_case)


def compute_mask(characters: CharacterSet, dialect: Dialect) -> CodePointMask:
    """Return the code points that `characters` matches in `dialect`, [CODE_POINT_COUNT]."""
    flags = characters.flags
    if flags & re.ASCII:
        dialect = _PYTHON_ASCII
    mask = np.zeros(CODE_POINT_COUNT, bool)
    if characters.is_dot:
        mask[list(map(ord, dialect.line_terminators))] = not flags & re.DOTALL
        return ~mask
    for first, last in characters.ranges:
        mask[first : last + 1] = True
    classes = {"d": dialect.digit, "w": dialect.word, "s": dialect.space}
    for letter in characters.categories:
        category = _scan_unicode(dialect.engine, classes[letter.lower()])
        category = _apply_case(category, flags, dialect)
        mask |= ~category if letter.isupper() else category
    mask = _apply_case(mask, flags, dialect)
    return ~mask if characters.is_negated else mask


@cache
def _scan_unicode(engine: Any, character_class: str) -> CodePointMask:
    mask = np.zeros(CODE_POINT_COUNT, bool)
    all_characters = decode_code_points(np.arange(CODE_POINT_COUNT))
    for run in engine.finditer(character_class + "+", all_characters):
        mask[run.start() : run.end()] = True
    return mask


def _apply_case(mask: CodePointMask, flags: int, dialect: Dialect) -> CodePointMask:
    """Under IGNORECASE, return `mask` with the other cases of its members added."""
    if not flags & re.IGNORECASE:
        return mask
    code_points, groups = _group_by_case(dialect.fold_case)
    closure = mask.copy()
    closure[code_points] = np.isin(groups, groups[mask[code_points]])
    return closure


@cache
def _group_by_case(fold_case: Callable[[str], str]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the cased code points, and for each the index of its group of equal characters."""
    characters = list_cased_characters()
    _, groups = np.unique(list(map(fold_case, characters)), return_inverse=True)
    return np.array(list(map(ord, characters))), groups

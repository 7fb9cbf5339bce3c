"""Parses regular expressions. The only module that uses CPython's private `re._parser`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from gelato.constraints.regex_syntax import (
    Alternation,
    Anchor,
    AnchorKind,
    CharacterSet,
    Lookahead,
    Lookbehind,
    Repeat,
    Term,
    Terms,
)
from gelato.errors import InvalidConstraint, TooLarge, UnsupportedConstraint, UserError
from gelato.limits import check_pattern_length, refuse_deep_nesting

_LEAF_FLAGS = int(re.IGNORECASE | re.DOTALL | re.ASCII)
_CHARACTER_TYPE_FLAGS = int(re.ASCII | re.UNICODE)
_SUPPORTED_FLAGS = _LEAF_FLAGS | int(re.MULTILINE | re.VERBOSE | re.UNICODE)
_CATEGORY_LETTERS = {
    "CATEGORY_DIGIT": "d",
    "CATEGORY_NOT_DIGIT": "D",
    "CATEGORY_SPACE": "s",
    "CATEGORY_NOT_SPACE": "S",
    "CATEGORY_WORD": "w",
    "CATEGORY_NOT_WORD": "W",
}
_ANCHOR_KINDS = {
    "AT_BEGINNING_STRING": AnchorKind.TEXT_START,
    "AT_BEGINNING": AnchorKind.TEXT_START,
    "AT_END_STRING": AnchorKind.TEXT_END,
    "AT_END": AnchorKind.DOLLAR,
    "AT_BOUNDARY": AnchorKind.WORD_BOUNDARY,
}
_MULTILINE_ANCHOR_KINDS = _ANCHOR_KINDS | {
    "AT_BEGINNING": AnchorKind.LINE_START,
    "AT_END": AnchorKind.LINE_END,
}
_UNSUPPORTED_FEATURES = {
    "GROUPREF": "a back-reference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
    "AT_NON_BOUNDARY": r"\B",
}


def parse_regex(pattern: str, flags: int = 0) -> Terms:
    """Return the syntax tree of `pattern`.

    Args:
        pattern: a regular expression in the syntax of `re`.
        flags: any of ASCII, DOTALL, IGNORECASE, MULTILINE, UNICODE and VERBOSE.

    Raises:
        InvalidConstraint: if `pattern` is malformed, or `flags` has another bit.
        UnsupportedConstraint: if `pattern` has a feature that the automata cannot enforce.
        TooLarge: if it is too long, is nested too deeply, or has too large a repeat count.
    """
    check_pattern_length(len(pattern))
    if flags & ~_SUPPORTED_FLAGS:
        raise InvalidConstraint(
            f"flags is {flags:#x}; expected a combination of re.ASCII, re.DOTALL, re.IGNORECASE, "
            "re.MULTILINE, re.UNICODE and re.VERBOSE"
        )
    with _convert_errors():
        tree = _parser.parse(pattern, int(flags))
        return _convert_sequence(tree, int(tree.state.flags))


def compile_regex(pattern: str, flags: int = 0) -> re.Pattern[str]:
    """Return `re.compile(pattern, flags)`.

    Raises:
        InvalidConstraint, TooLarge: in place of the errors of `re`.
    """
    with _convert_errors():
        return re.compile(pattern, flags)


@contextmanager
def _convert_errors() -> Iterator[None]:
    try:
        with refuse_deep_nesting("the pattern"):
            yield
    except UserError:
        raise
    except OverflowError as error:
        raise TooLarge(f"a number in the pattern is past the limit of `re`: {error}") from error
    except (re.error, ValueError) as error:
        raise InvalidConstraint(f"not a valid regular expression: {error}") from error


def _convert_sequence(subpattern: Any, flags: int) -> Terms:
    terms: list[Term] = []
    for opcode, argument in subpattern.data:
        if opcode.name == "SUBPATTERN":
            _, added_flags, removed_flags, body = argument
            replaced_flags = _CHARACTER_TYPE_FLAGS if added_flags & _CHARACTER_TYPE_FLAGS else 0
            group_flags = (flags & ~replaced_flags | added_flags) & ~removed_flags
            terms += _convert_sequence(body, group_flags)
        else:
            terms.append(_convert_term(opcode, argument, flags))
    return tuple(terms)


def _convert_term(opcode: Any, argument: Any, flags: int) -> Term:
    leaf_flags = flags & _LEAF_FLAGS
    match opcode.name:
        case "LITERAL" | "NOT_LITERAL":
            return _create_literal(argument, opcode.name == "NOT_LITERAL", leaf_flags)
        case "ANY":
            return CharacterSet(leaf_flags, is_dot=True)
        case "IN":
            return _convert_class(argument, leaf_flags)
        case "BRANCH":
            return Alternation(tuple(_convert_sequence(branch, flags) for branch in argument[1]))
        case "FAILURE":
            return Alternation(())
        case "MAX_REPEAT" | "MIN_REPEAT":
            min_count, max_count, body = argument
            max_count = None if max_count == _parser.MAXREPEAT else max_count
            return Repeat(_convert_sequence(body, flags), min_count, max_count)
        case "ASSERT" | "ASSERT_NOT":
            direction, body = argument
            create_assertion = Lookahead if direction > 0 else _create_lookbehind
            return create_assertion(_convert_sequence(body, flags), opcode.name == "ASSERT")
        case "AT":
            kinds = _MULTILINE_ANCHOR_KINDS if flags & re.MULTILINE else _ANCHOR_KINDS
            if argument.name not in kinds:
                raise _create_feature_error(argument.name)
            return Anchor(kinds[argument.name], leaf_flags)
    raise _create_feature_error(opcode.name)


@lru_cache(maxsize=4096)
def _create_literal(code_point: int, is_negated: bool, flags: int) -> CharacterSet:
    return CharacterSet(flags, ((code_point, code_point),), is_negated=is_negated)


def _convert_class(members: list[tuple[Any, Any]], flags: int) -> CharacterSet:
    ranges = []
    categories = ""
    is_negated = False
    for opcode, argument in members:
        match opcode.name:
            case "NEGATE":
                is_negated = True
            case "LITERAL":
                ranges.append((argument, argument))
            case "RANGE":
                ranges.append(argument)
            case "CATEGORY" if argument.name in _CATEGORY_LETTERS:
                categories += _CATEGORY_LETTERS[argument.name]
            case name:
                raise _create_feature_error(name)
    return CharacterSet(flags, tuple(ranges), categories, is_negated)


def _create_lookbehind(body: Terms, is_positive: bool) -> Lookbehind:
    if len(body) != 1 or not isinstance(body[0], CharacterSet):
        raise _create_feature_error("a look-behind of more than one character")
    return Lookbehind(body[0], is_positive)


def _create_feature_error(name: str) -> UnsupportedConstraint:
    feature = _UNSUPPORTED_FEATURES.get(name, name)
    return UnsupportedConstraint(f"the pattern has {feature}, which cannot be enforced")

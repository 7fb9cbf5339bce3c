"""Patterns for JSON's punctuation and plain values. The only module that uses outlines-core.

outlines-core ignores or mistranslates bounds, patterns, `allOf` and unlisted required names. So it
is given one object or array at a time, with a placeholder for each member, and its output is
edited. That relies on the undocumented text of its patterns.
"""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from outlines_core import json_schema

from gelato.limits import check_pattern_length

BOOLEAN_PATTERN: str = json_schema.BOOLEAN
NULL_PATTERN: str = json_schema.NULL
# One character of a string's value, and the value of a UUID; neither includes the quotes.
CHARACTER_PATTERN: str = json_schema.STRING_INNER
UUID_PATTERN: str = json_schema.UUID.strip('"')

_WHITESPACE = r"(?: |\n[ \t]*)?"
_COMMA_UNLESS_FIRST = r"(?:(?<=\{)|(?<!\{),)"


def build_object_pattern(members: dict[str, str], required: Collection[str]) -> str:
    """Return the pattern for an object that has `members` in that order, and no others.

    Args:
        members: the pattern of the value for the pattern of each name, quotes included.
        required: the keys of `members` that cannot be omitted.

    Raises:
        TooLarge: if the pattern is too long.
    """
    parts = [*members, *members.values()]
    properties = {
        f"P{index}": {"const": f"P{len(members) + index}"} for index in range(len(members))
    }
    required_placeholders = [f"P{index}" for index, name in enumerate(members) if name in required]
    if required_placeholders:
        layout = _build_layout({"properties": properties, "required": required_placeholders})
        return _substitute_placeholders(layout, parts)
    # With no required member, outlines-core's pattern is quadratic in the number of members. So a
    # required sentinel is inserted first, and then removed from the pattern.
    layout = _build_layout({"properties": {"X": {"const": "X"}, **properties}, "required": ["X"]})
    _, _, optional_members = layout.partition('"X": ?"X"')
    layout = r"\{" + optional_members.replace(",", _COMMA_UNLESS_FIRST)
    return _substitute_placeholders(layout, parts)


def build_map_pattern(value: str) -> str:
    """Return the pattern for an object with any names, whose values match the pattern `value`."""
    return r"\{" + _build_list_pattern(f"{json_schema.STRING}: ?{value}", 0, None) + r"\}"


def build_array_pattern(item: str, min_items: int, max_items: int | None) -> str:
    """Return the pattern for an array whose items match the pattern `item`; None is no bound."""
    return r"\[" + _build_list_pattern(item, min_items, max_items) + r"\]"


def build_tuple_pattern(
    prefix_items: Sequence[str], item: str, min_items: int, max_items: int | None
) -> str:
    """Return the pattern for an array that has all of `prefix_items`, and then copies of `item`.

    `min_items` and `max_items` bound the total; None is no bound.
    """
    prefix = f",{_WHITESPACE}".join(prefix_items)
    min_count = max(0, min_items - len(prefix_items))
    max_count = "" if max_items is None else max_items - len(prefix_items)
    suffix = f"(?:,{_WHITESPACE}{item}){{{min_count},{max_count}}}"
    return rf"\[{_WHITESPACE}{prefix}{suffix}{_WHITESPACE}\]"


def _build_list_pattern(item: str, min_items: int, max_items: int | None) -> str:
    """Return the pattern for the text between an array's brackets."""
    if max_items == 0:
        return ""
    skeleton = {"type": "array", "items": {"const": "P0"}, "minItems": min_items}
    if max_items is not None:
        skeleton["maxItems"] = max_items
    pattern = _substitute_placeholders(_build_layout(skeleton), [item])
    return pattern.removeprefix(r"\[").removesuffix(r"\]")


def _build_layout(skeleton: dict[str, Any]) -> str:
    pattern: str = json_schema.build_regex_from_schema(json.dumps(skeleton), "~")
    # Each position that allows whitespace costs states, so the unusual positions are dropped.
    return pattern.replace("~:~", ": ?").replace("~,", ",").replace("~", _WHITESPACE)


def _substitute_placeholders(layout: str, parts: list[str]) -> str:
    """Replace the strings "P0", "P1" and so on in `layout` by the patterns `parts`."""
    placeholder = re.compile(r'"P(\d+)"')
    check_pattern_length(sum(len(parts[int(index)]) for index in placeholder.findall(layout)))
    return placeholder.sub(lambda match: parts[int(match[1])], layout)

"""Translates a schema to a pattern, by recursion over its subschemas."""

import json
import re
from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

from gelato.constraints.json_schema import layout
from gelato.constraints.json_schema.combinators import (
    check_disjoint,
    list_constants,
    merge_schemas,
)
from gelato.constraints.json_schema.numbers import build_number_pattern
from gelato.constraints.json_schema.schemas import (
    ALL_TYPES,
    FALSE_SCHEMA,
    KEYWORDS_BY_TYPE,
    SCALAR_TYPES,
    Schema,
    get_item_schema,
    get_member_schema,
    list_types,
)
from gelato.constraints.json_schema.strings import build_string_pattern
from gelato.constraints.regex_syntax import NEVER_PATTERN, collect_patterns
from gelato.errors import TooLarge
from gelato.limits import MAX_COUNTED_ITEMS, MAX_PATTERN_NODES, refuse_deep_nesting

# The levels of the document in which a value of unspecified type may be an array or an object.
_OPEN_DEPTH = 2


class _Context(NamedTuple):
    """The position of a subschema.

    Attributes:
        depth: the number of arrays and objects around its value.
        copy_count: the copies of its automaton that the arrays around it need to count items.
    """

    depth: int = 0
    copy_count: int = 1

    def enter_container(self, item_count: int = 1) -> "_Context":
        return _Context(self.depth + 1, self.copy_count * max(1, item_count))


def translate_schema(schema: Schema) -> str:
    """Return a pattern that matches only texts that are valid under `schema`.

    Args:
        schema: the result of `load_schema`.

    Raises:
        UnsupportedConstraint: if a combination of keywords cannot be enforced.
        TooLarge: if the pattern is past the limits.
    """
    with refuse_deep_nesting("the schema"):
        return " ?" + _translate_value(schema, _Context())


def _translate_value(schema: Schema, context: _Context) -> str:
    if (values := list_constants(schema)) is not None:
        return _join_alternatives(map(_translate_constant, values))
    for keyword in "allOf", "oneOf", "anyOf":
        if keyword in schema:
            return _translate_combinator(keyword, schema, context)
    types = list_types(schema)
    if "type" not in schema:
        # Type-specific keywords imply the intended type.
        implied = [name for name, keywords in KEYWORDS_BY_TYPE.items() if schema.keys() & keywords]
        types = implied or list(ALL_TYPES if context.depth < _OPEN_DEPTH else SCALAR_TYPES)
    if "number" in types:
        types = [name for name in types if name != "integer"]
    return _join_alternatives(_translate_type(name, schema, context) for name in types)


def _translate_combinator(keyword: str, schema: Schema, context: _Context) -> str:
    siblings = {key: value for key, value in schema.items() if key != keyword}
    if keyword == "allOf":
        return _translate_value(reduce(merge_schemas, schema[keyword], siblings), context)
    branches: Iterable[Schema] = (merge_schemas(siblings, branch) for branch in schema[keyword])
    if keyword == "oneOf":
        branches = list(branches)
        check_disjoint(branches)
    return _join_alternatives(_translate_value(branch, context) for branch in branches)


def _translate_type(name: str, schema: Schema, context: _Context) -> str:
    match name:
        case "object":
            return _translate_object(schema, context.enter_container())
        case "array":
            return _translate_array(schema, context)
        case "string":
            return build_string_pattern(schema, context.copy_count)
        case "number" | "integer":
            return build_number_pattern(schema, is_integer=name == "integer")
    return layout.BOOLEAN_PATTERN if name == "boolean" else layout.NULL_PATTERN


def _translate_object(schema: Schema, member_context: _Context) -> str:
    """Members follow the schema's order. Additional ones are allowed only if it names none."""
    required = schema.get("required", [])
    names = list(dict.fromkeys([*schema.get("properties", ()), *required]))
    if not names:
        value = _translate_value(schema.get("additionalProperties", {}), member_context)
        return layout.build_map_pattern(value)
    values = collect_patterns(
        _translate_value(get_member_schema(schema, name), member_context) for name in names
    )
    members = dict(zip(map(_translate_constant, names), values, strict=True))
    return layout.build_object_pattern(members, set(map(_translate_constant, required)))


def _translate_array(schema: Schema, context: _Context) -> str:
    min_items, max_items = _get_item_bounds(schema)
    if max_items is not None and max_items < min_items:
        return NEVER_PATTERN
    if min_items > MAX_PATTERN_NODES:
        raise TooLarge(f"minItems is past the limit of {MAX_PATTERN_NODES:,} parts of a pattern")
    prefix_length = len(schema.get("prefixItems", ()))
    is_tuple = prefix_length > 0 and max_items != 0
    if is_tuple:
        prefix_length = min(prefix_length, max_items or prefix_length)
        # Items after the prefix are generated only if the schema describes or requires them.
        if "items" not in schema:
            max_items = max(prefix_length, min_items)
    item_context = context.enter_container((max_items or min_items) - prefix_length)
    item = _translate_value(get_item_schema(schema, prefix_length), item_context)
    if not is_tuple:
        return layout.build_array_pattern(item, min_items, max_items)
    prefix_items = collect_patterns(
        _translate_value(get_item_schema(schema, index), context.enter_container())
        for index in range(prefix_length)
    )
    return layout.build_tuple_pattern(prefix_items, item, min_items, max_items)


def _get_item_bounds(schema: Schema) -> tuple[int, int | None]:
    """Return the bounds on the items that are generated; None is no bound."""
    min_items = int(schema.get("minItems", 0))
    upper_bounds = [int(schema["maxItems"])] if "maxItems" in schema else []
    if schema.get("items") == FALSE_SCHEMA:
        upper_bounds.append(len(schema.get("prefixItems", ())))
    if not upper_bounds:
        return min_items, None
    return min_items, min(*upper_bounds, max(min_items, MAX_COUNTED_ITEMS))


def _join_alternatives(patterns: Iterable[str]) -> str:
    alternatives = collect_patterns(patterns)
    return f"(?:{'|'.join(alternatives)})" if alternatives else NEVER_PATTERN


def _translate_constant(value: Any) -> str:
    """Non-ASCII characters are not escaped, except for U+FFFD, which no token can produce."""
    text = json.dumps(value, ensure_ascii=False)
    return re.escape(text.replace("\ufffd", r"\ufffd"))

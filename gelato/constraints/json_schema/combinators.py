"""Reduces `allOf` to one schema, and checks that a `oneOf` is equivalent to an `anyOf`."""

import math
from collections import defaultdict
from collections.abc import Hashable
from itertools import combinations
from typing import Any

from gelato.constraints.json_schema.schemas import (
    FALSE_SCHEMA,
    LOWER_BOUNDS,
    UPPER_BOUNDS,
    Schema,
    get_item_schema,
    get_member_schema,
    list_types,
)
from gelato.constraints.json_schema.validation import create_validator
from gelato.errors import TooLarge, UnsupportedConstraint
from gelato.limits import MAX_ONE_OF_PAIRS

_LOWER_LIMITS = (*LOWER_BOUNDS, "minLength", "minItems")
_UPPER_LIMITS = (*UPPER_BOUNDS, "maxLength", "maxItems")


def list_constants(schema: Schema) -> list[Any] | None:
    """Return the values that are valid under `schema` if it has `enum` or `const`; else None."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if values is None or schema.keys() == {"enum"}:
        return values
    others = {key: value for key, value in schema.items() if key != "enum" or "const" in schema}
    return list(filter(create_validator(others).is_valid, values))


def merge_schemas(left: Schema, right: Schema) -> Schema:
    """Return one schema for the values that are valid under both `left` and `right`.

    Raises:
        UnsupportedConstraint: if they differ in a keyword that cannot be merged, such as `pattern`.
    """
    if not left or not right:
        return left or right
    for schema, other in (left, right), (right, left):
        if (values := list_constants(schema)) is not None:
            return {"enum": list(filter(create_validator(other).is_valid, values))}
    merged = left | right
    for keyword in (left.keys() & right.keys()) - {"properties", "prefixItems"}:
        merged[keyword] = _merge_keyword(keyword, left, right)
    if "properties" in merged:
        merged["properties"] = {
            name: merge_schemas(get_member_schema(left, name), get_member_schema(right, name))
            for name in left.get("properties", {}) | right.get("properties", {})
        }
    if "prefixItems" in merged:
        item_count = max(len(schema.get("prefixItems", ())) for schema in (left, right))
        merged["prefixItems"] = [
            merge_schemas(get_item_schema(left, index), get_item_schema(right, index))
            for index in range(item_count)
        ]
    return FALSE_SCHEMA if merged.get("type") == [] else merged


def _merge_keyword(keyword: str, left: Schema, right: Schema) -> Any:
    if keyword == "type":
        return [name for name in list_types(left) if name in list_types(right)]
    if keyword == "required":
        return list(dict.fromkeys(left[keyword] + right[keyword]))
    if keyword == "allOf":
        return left[keyword] + [part for part in right[keyword] if part not in left[keyword]]
    if keyword in _LOWER_LIMITS:
        return max(left[keyword], right[keyword])
    if keyword in _UPPER_LIMITS:
        return min(left[keyword], right[keyword])
    if keyword in ("items", "additionalProperties"):
        return merge_schemas(left[keyword], right[keyword])
    if left[keyword] != right[keyword]:
        raise UnsupportedConstraint(
            f"allOf cannot be enforced where two parts differ in {keyword!r}"
        )
    return right[keyword]


def check_disjoint(branches: list[Schema]) -> None:
    """Check that no value is valid under two of `branches`, the subschemas of a `oneOf`.

    Raises:
        UnsupportedConstraint: if their types and constants do not prove it.
        TooLarge: if more than MAX_ONE_OF_PAIRS pairs would have to be compared.
    """
    if not _are_all_disjoint(branches):
        raise UnsupportedConstraint(
            "oneOf cannot be enforced where a value may meet two branches; use anyOf, or "
            "distinguish the branches by type or by a required constant"
        )


def _are_all_disjoint(branches: list[Schema]) -> bool:
    """Constants are compared by hashing, since there may be thousands of branches."""
    constants: list[Any] = []
    open_branches = []
    for branch in branches:
        values = list_constants(branch)
        if values is None:
            open_branches.append(branch)
        else:
            constants += {_make_hashable(value): value for value in values}.values()
    if len(set(map(_make_hashable, constants))) < len(constants):
        return False
    groups = _group_by_discriminator(open_branches)
    if (pair_count := _count_pairs(groups)) > MAX_ONE_OF_PAIRS:
        raise TooLarge(
            f"oneOf has {pair_count:,} pairs of branches that no required constant distinguishes, "
            f"past the limit of {MAX_ONE_OF_PAIRS:,}; use anyOf"
        )
    validators = map(create_validator, open_branches if constants else ())
    if any(any(map(validator.is_valid, constants)) for validator in validators):
        return False
    return all(_are_disjoint(*pair) for group in groups for pair in combinations(group, 2))


def _group_by_discriminator(branches: list[Schema]) -> list[list[Schema]]:
    """Return groups of `branches`, such that two that share no group are disjoint."""
    groupings = [[branches]]
    if branches and all(list_types(branch) == ["object"] for branch in branches):
        for name in set.intersection(*(set(branch.get("required", ())) for branch in branches)):
            groups = defaultdict(list)
            for branch in branches:
                values = list_constants(get_member_schema(branch, name))
                if values is None:
                    break
                for key in set(map(_make_hashable, values)):
                    groups[key].append(branch)
            else:
                groupings.append(list(groups.values()))
    return min(groupings, key=_count_pairs)


def _count_pairs(groups: list[list[Schema]]) -> int:
    return sum(math.comb(len(group), 2) for group in groups)


def _make_hashable(value: Any) -> Hashable:
    """Return a key with JSON's equality: 1 equals 1.0 but not true, and members have no order."""
    if isinstance(value, dict):
        return frozenset((name, _make_hashable(item)) for name, item in value.items())
    if isinstance(value, list):
        return list, *map(_make_hashable, value)
    return isinstance(value, bool), value


def _are_disjoint(left: Schema, right: Schema) -> bool:
    """Return whether types or constants prove that no value is valid under both schemas."""
    if list_constants(left) is not None or list_constants(right) is not None:
        return not list_constants(merge_schemas(left, right))
    common_types = set(list_types(left)) & set(list_types(right))
    if common_types != {"object"}:
        return not common_types
    return any(
        _are_disjoint(get_member_schema(left, name), get_member_schema(right, name))
        for name in dict.fromkeys([*left.get("required", ()), *right.get("required", ())])
    )

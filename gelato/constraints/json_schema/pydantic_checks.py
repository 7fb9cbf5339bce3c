"""Finds the checks of a pydantic model that its JSON schema does not express."""

from functools import partial
from typing import Any

from pydantic_core import to_jsonable_python

from gelato.constraints.json_schema.pydantic_internals import get_public_name, is_converter
from gelato.errors import UnsupportedConstraint

# Types that are parsed from a JSON value, and the limits that apply after parsing.
_PARSED_TYPES = "date", "time", "datetime", "timedelta", "decimal"
_PARSED_LIMITS = "ge", "gt", "le", "lt", "multiple_of", "now_op", "max_digits", "decimal_places"
# Types whose JSON schema accepts values that the model rejects.
_UNSUPPORTED_TYPES = {"complex": "complex", "is-subclass": "type[...]", "custom-error": "Hashable"}
_IGNORED_KEYS = "serialization", "metadata", "default", "python_schema"


def refuse_hidden_checks(node: Any, config: dict[str, Any]) -> None:
    """Raise `UnsupportedConstraint` if `node` has a check that its JSON schema lacks.

    Args:
        node: a core schema, or any part of one.
        config: the core config of the innermost model around `node`.
    """
    children = node if isinstance(node, list | tuple) else ()
    if isinstance(node, dict):
        # A model's fields are a dict too, and one of them may be called "type".
        is_schema = isinstance(node.get("type"), str)
        if is_schema:
            config = node.get("config", config)
            if check := _find_function_check(node) or _find_hidden_check(node, config):
                raise UnsupportedConstraint(f"the model's {check} cannot be enforced")
        children = [node[key] for key in node if not (is_schema and key in _IGNORED_KEYS)]
    for child in children:
        refuse_hidden_checks(child, config)


def _find_function_check(node: dict[str, Any]) -> str | None:
    """Return the name of the validator or discriminator function of `node`, if it can reject."""
    if node["type"].startswith("function-"):
        role = "validator"
        function = node["function"]["function"]
    elif callable(node.get("discriminator")):
        role = "discriminator"
        function = node["discriminator"]
    else:
        return None
    function = function.func if isinstance(function, partial) else function
    return None if is_converter(function) else f"{role} {get_public_name(function)}"


def _find_hidden_check(node: dict[str, Any], config: dict[str, Any]) -> str | None:
    kind = node["type"]
    if kind in _UNSUPPORTED_TYPES:
        return f"type {_UNSUPPORTED_TYPES[kind]}"
    if kind in _PARSED_TYPES and (limits := [name for name in _PARSED_LIMITS if name in node]):
        return f"limit {limits[0]} on a {kind}"
    if node.get("tz_constraint", "aware") != "aware":
        return "limit on time zones"
    if not {"http", "https"} <= set(node.get("allowed_schemes") or ("http", "https")):
        return "list of URL schemes"
    if "keys_schema" in node and not _are_plain_strings(node["keys_schema"], config):
        return "dict with keys that are not plain strings"
    if node.get("ascii_only"):
        return "ascii_only"
    if _needs_alias_path(node.get("validation_alias"), config):
        return f"AliasPath {node['validation_alias']}"
    for value in [*node.get("expected", ()), *(item.value for item in node.get("members", ()))]:
        if to_jsonable_python(value, serialize_unknown=True) != value:
            return f"{kind} value {value!r}, which is not a JSON value,"
    return None


def _are_plain_strings(keys_schema: dict[str, Any], config: dict[str, Any]) -> bool:
    has_length_limit = config.get("str_min_length") or "str_max_length" in config
    return keys_schema["type"] == "any" or (keys_schema["type"] == "str" and not has_length_limit)


def _needs_alias_path(alias: Any, config: dict[str, Any]) -> bool:
    """Return whether the key in the JSON schema is not one that the field is read from."""
    if not isinstance(alias, list) or config.get("validate_by_name"):
        return False
    return not any(isinstance(path, list) and len(path) == 1 for path in alias)

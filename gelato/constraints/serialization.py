"""Parses the JSON form of a constraint, which `Constraint.to_dict` returns."""

import json
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from gelato.constraints.base import All, AnyOf, Constraint
from gelato.constraints.counts import Sentences, Words
from gelato.constraints.formats import Infill, Json, Regex, Template
from gelato.constraints.lexical import Contains, EndsWith, InOrder
from gelato.errors import InvalidArgument, InvalidConstraint, TooLarge, UserError
from gelato.limits import MAX_SERIALIZED_DEPTH, MAX_SERIALIZED_LENGTH, MAX_SERIALIZED_SCHEMAS

# Takes a field's value and its path, and returns the constructor's argument.
type _FieldParser = Callable[[Any, str], Any]

_ROOT_PATH = "constraint"
_MAX_MESSAGE_LENGTH = 500
# Enough for any float. Python refuses to format integers that are much longer.
_MAX_INTEGER_BITS = 1024
_JSON_TYPE_NAMES = {
    dict: "object",
    list: "array",
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
}


class _ConstraintType(NamedTuple):
    """One value of "type". The fields are the keyword arguments of `constructor`."""

    constructor: Callable[..., Constraint]
    required_fields: dict[str, _FieldParser]
    optional_fields: dict[str, _FieldParser]


def parse_constraint(data: Mapping[str, Any] | str) -> Constraint:
    """Return the constraint that `data` describes. It never reads a file or a URL.

    >>> parse_constraint({"type": "not", "part": {"type": "contains", "words": ["cat"]}})
    ~Contains('cat')

    Args:
        data: the result of `Constraint.to_dict`, or its JSON text; it may be untrusted. An optional
            field may be omitted or null. docs/serialization.md lists the fields.

    Raises:
        InvalidConstraint: if `data` is malformed. Each error's message starts with the path of the
            value at fault, such as `constraint.parts[1].words`.
        UnsupportedConstraint: if the constraint cannot be enforced.
        TooLarge: if `data` or the constraint is past the limits.
    """
    if isinstance(data, str):
        data = _load_text(data)
    _check_size(data)
    return _parse_node(data, _ROOT_PATH)


def _load_text(text: str) -> Any:
    _check_limits(len(text))
    try:
        return json.loads(text)
    except RecursionError:
        raise TooLarge(f"{_ROOT_PATH} is nested past Python's recursion limit") from None
    except ValueError as error:
        raise InvalidConstraint(f"{_ROOT_PATH} is not valid JSON: {error}") from error


def _check_size(data: Any) -> None:
    """The length of `data` is one for each value, plus the length of each string and key."""
    length = 0
    schema_count = 0
    stack = [(data, 0)]
    while stack:
        value, depth = stack.pop()
        if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
            raise TooLarge(
                f"{_ROOT_PATH} has an integer past the limit of {_MAX_INTEGER_BITS} bits"
            )
        is_container = isinstance(value, Mapping | list | tuple)
        length += len(value) if is_container or isinstance(value, str) else 0
        schema_count += isinstance(value, Mapping) and value.get("type") == "json"
        _check_limits(length, depth, schema_count)
        if is_container:
            children = [*value, *value.values()] if isinstance(value, Mapping) else value
            stack += [(child, depth + 1) for child in children]


def _check_limits(length: int, depth: int = 0, schema_count: int = 0) -> None:
    if length > MAX_SERIALIZED_LENGTH:
        raise TooLarge(f"{_ROOT_PATH} is past the limit of {MAX_SERIALIZED_LENGTH:,} characters")
    if depth > MAX_SERIALIZED_DEPTH:
        raise TooLarge(f"{_ROOT_PATH} is nested past the limit of {MAX_SERIALIZED_DEPTH} levels")
    if schema_count > MAX_SERIALIZED_SCHEMAS:
        raise TooLarge(f"{_ROOT_PATH} is past the limit of {MAX_SERIALIZED_SCHEMAS} schemas")


@contextmanager
def _prefix_errors(path: str) -> Iterator[None]:
    """Start a constructor's error message with `path`, and truncate any input that it quotes."""
    try:
        yield
    except UserError as error:
        error_class = InvalidConstraint if isinstance(error, InvalidArgument) else type(error)
        # A lone surrogate in the message could not be encoded in a response.
        message = str(error).encode(errors="backslashreplace").decode()
        if len(message) > _MAX_MESSAGE_LENGTH:
            half_length = _MAX_MESSAGE_LENGTH // 2
            message = f"{message[:half_length]}...{message[-half_length:]}"
        raise error_class(f"{path}: {message}") from error


def _parse_node(data: Any, path: str) -> Constraint:
    if not isinstance(data, Mapping):
        raise _create_type_error(data, path, dict)
    type_name = data.get("type")
    if not isinstance(type_name, str) or type_name not in _CONSTRAINT_TYPES:
        raise InvalidConstraint(
            f"{path}.type is {reprlib.repr(type_name)}; expected one of "
            f"{', '.join(_CONSTRAINT_TYPES)}"
        )
    constructor, required_fields, optional_fields = _CONSTRAINT_TYPES[type_name]
    parsers = required_fields | optional_fields
    for name in data:
        if name != "type" and name not in parsers:
            raise InvalidConstraint(
                f"{path} has the unknown field {reprlib.repr(name)}; the fields of {type_name!r} "
                f"are {', '.join(parsers)}"
            )
    arguments = {}
    for name, parse_field in parsers.items():
        if data.get(name) is not None:
            arguments[name] = parse_field(data[name], f"{path}.{name}")
        elif name in required_fields:
            raise InvalidConstraint(f"{path}.{name} is missing or null; {type_name!r} requires it")
    with _prefix_errors(path):
        return constructor(**arguments)


def _create_type_error(value: Any, path: str, *expected_types: type) -> InvalidConstraint:
    actual = _JSON_TYPE_NAMES.get(type(value), type(value).__name__)
    expected = " or ".join(_JSON_TYPE_NAMES[json_type] for json_type in expected_types)
    return InvalidConstraint(f"{path} has type {actual}; expected {expected}")


def _create_type_parser(*expected_types: type) -> _FieldParser:
    def parse_value(value: Any, path: str) -> Any:
        # bool is a subclass of int.
        is_unexpected_boolean = isinstance(value, bool) and bool not in expected_types
        if is_unexpected_boolean or not isinstance(value, expected_types):
            raise _create_type_error(value, path, *expected_types)
        return value

    return parse_value


def _create_array_parser(parse_item: _FieldParser) -> _FieldParser:
    def parse_array(value: Any, path: str) -> list[Any]:
        if not isinstance(value, list):
            raise _create_type_error(value, path, list)
        if not value:
            raise InvalidConstraint(f"{path} is empty; expected at least one item")
        return [parse_item(item, f"{path}[{index}]") for index, item in enumerate(value)]

    return parse_array


_parse_boolean = _create_type_parser(bool)
_parse_integer = _create_type_parser(int)
_parse_string = _create_type_parser(str)
_parse_strings = _create_array_parser(_parse_string)
_parse_nodes = _create_array_parser(_parse_node)


def _parse_word_range(value: Any, path: str) -> Any:
    parse_field = (
        _create_array_parser(_parse_integer) if isinstance(value, list) else _parse_integer
    )
    return parse_field(value, path)


def _parse_ordered_item(value: Any, path: str) -> Contains:
    """Parse an item of "in_order": a "contains", or as a shorthand its word or its words."""
    if isinstance(value, str | list):
        words = [value] if isinstance(value, str) else _parse_strings(value, path)
        with _prefix_errors(path):
            return Contains(*words)
    item = _parse_node(value, path)
    if not isinstance(item, Contains):
        raise InvalidConstraint(f"{path}.type is {value['type']!r}; expected 'contains'")
    return item


_CONSTRAINT_TYPES = {
    "all": _ConstraintType(lambda parts: All.of(*parts), {"parts": _parse_nodes}, {}),
    "any": _ConstraintType(lambda parts: AnyOf.of(*parts), {"parts": _parse_nodes}, {}),
    "not": _ConstraintType(lambda part: ~part, {"part": _parse_node}, {}),
    "contains": _ConstraintType(
        lambda words, **options: Contains(*words, **options),
        {"words": _parse_strings},
        {"inflect": _parse_boolean, "at_word": _parse_integer},
    ),
    "in_order": _ConstraintType(
        lambda items: InOrder(*items), {"items": _create_array_parser(_parse_ordered_item)}, {}
    ),
    "ends_with": _ConstraintType(
        lambda suffixes: EndsWith(*suffixes), {"suffixes": _parse_strings}, {}
    ),
    "words": _ConstraintType(Words, {"low": _parse_integer}, {"high": _parse_integer}),
    "sentences": _ConstraintType(Sentences, {"low": _parse_integer}, {"high": _parse_integer}),
    "regex": _ConstraintType(Regex, {"pattern": _parse_string}, {"flags": _parse_integer}),
    "template": _ConstraintType(Template, {"text": _parse_string}, {"words": _parse_word_range}),
    "json": _ConstraintType(Json, {"schema": _create_type_parser(dict, bool)}, {}),
    "infill": _ConstraintType(Infill, {"suffix": _parse_string}, {"gap": _parse_node}),
}

"""Loads a schema: validates it, refuses what cannot be enforced, and inlines its references."""

import json
import reprlib
from collections.abc import Mapping
from itertools import chain
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from gelato.constraints.json_schema.schemas import FALSE_SCHEMA, KEYWORDS_BY_TYPE, Schema
from gelato.constraints.json_schema.strings import FORMAT_PATTERNS
from gelato.constraints.json_schema.validation import compile_search, create_validator, load_json
from gelato.errors import InvalidConstraint, TooLarge, UnsupportedConstraint, UserError
from gelato.limits import MAX_SCHEMA_LENGTH, MAX_SCHEMA_PARTS, refuse_deep_nesting

_SUBSCHEMA_KEYWORDS = ("items", "additionalProperties")
_SUBSCHEMA_LIST_KEYWORDS = ("prefixItems", "anyOf", "oneOf", "allOf")
_ENFORCED_KEYWORDS = {"type", "enum", "const", "$ref", *_SUBSCHEMA_LIST_KEYWORDS}
_ENFORCED_KEYWORDS.update(chain.from_iterable(KEYWORDS_BY_TYPE.values()))
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "discriminator"}
_ANNOTATIONS |= {"readOnly", "writeOnly", "$comment", "$schema", "$defs", "definitions"}


def load_schema(source: Any) -> Schema:
    """Return the schema of `source`, without references or annotations.

    Args:
        source: a mapping, a Boolean schema, the JSON text of either, or a pydantic model.

    Raises:
        InvalidConstraint: if it is malformed.
        UnsupportedConstraint: if it has a keyword, a format or a check that cannot be enforced.
        TooLarge: if it is past the limits.
    """
    with refuse_deep_nesting("the schema"):
        if hasattr(source, "model_json_schema"):
            # pydantic is an optional dependency.
            from gelato.constraints.json_schema.pydantic_models import generate_model_schema

            source = generate_model_schema(source)
        root = _convert_to_json(source)
        schema = _ReferenceInliner(root).inline_schema(root, "#", ())
        create_validator(schema)
    return schema


def _convert_to_json(source: Any) -> Any:
    if not isinstance(source, Mapping | str | bool):
        raise InvalidConstraint(
            f"a schema is a dict or a pydantic model, not {reprlib.repr(source)}"
        )
    try:
        return load_json(source if isinstance(source, str) else json.dumps(source, default=dict))
    except (TypeError, ValueError) as error:
        raise InvalidConstraint(f"the schema is not JSON: {error}") from error


def _check_keyword(keyword: str, value: Any, pointer: str) -> None:
    """`pointer` is the JSON pointer of the subschema that has `keyword`."""
    is_unknown_format = keyword == "format" and str(value) not in FORMAT_PATTERNS
    if is_unknown_format or keyword not in _ENFORCED_KEYWORDS:
        name = f"format {value!r}" if is_unknown_format else f"keyword {keyword!r}"
        raise UnsupportedConstraint(f"the schema's {name}, at {pointer}, cannot be enforced")
    if keyword == "pattern" and isinstance(value, str):
        try:
            compile_search(value)
        except UserError as error:
            raise type(error)(f"at {pointer}/pattern: {error}") from error


class _ReferenceInliner:
    """In its methods, `references` are those that are being inlined, outermost first."""

    def __init__(self, root: Any) -> None:
        # The registry has only `root` and no retrieval function, so no file or URL is ever read.
        self._resolver = Registry().with_resource("", DRAFT202012.create_resource(root)).resolver()
        self._part_count = 0
        self._length = 0

    def inline_schema(self, schema: Any, pointer: str, references: tuple[str, ...]) -> Schema:
        """Return a copy of `schema`, whose JSON pointer is `pointer`, with references inlined."""
        self._part_count += 1
        if self._part_count > MAX_SCHEMA_PARTS:
            raise TooLarge(f"the schema is past the limit of {MAX_SCHEMA_PARTS:,} parts")
        if isinstance(schema, bool):
            return {} if schema else FALSE_SCHEMA
        if not isinstance(schema, dict):
            raise InvalidConstraint(
                f"not a valid JSON schema, at {pointer}: {reprlib.repr(schema)} is not an object"
            )
        inlined: Schema = {}
        for keyword, value in schema.items():
            is_root_id = pointer == "#" and keyword == "$id"
            if keyword in _ANNOTATIONS or is_root_id or (keyword, value) == ("uniqueItems", False):
                continue
            _check_keyword(keyword, value, pointer)
            inlined[keyword] = self._inline_value(
                keyword, value, f"{pointer}/{keyword}", references
            )
        if "$ref" not in inlined:
            return inlined
        target = self._resolve_reference(str(inlined.pop("$ref")), references)
        return {"allOf": [target, inlined]} if inlined else target

    def _inline_value(
        self, keyword: str, value: Any, pointer: str, references: tuple[str, ...]
    ) -> Any:
        if keyword in _SUBSCHEMA_KEYWORDS:
            return self.inline_schema(value, pointer, references)
        if keyword in _SUBSCHEMA_LIST_KEYWORDS and isinstance(value, list):
            return [
                self.inline_schema(item, f"{pointer}/{index}", references)
                for index, item in enumerate(value)
            ]
        if keyword == "properties" and isinstance(value, dict):
            self._add_length(sum(map(len, value)))
            return {
                name: self.inline_schema(member, f"{pointer}/{name}", references)
                for name, member in value.items()
            }
        self._add_length(len(str(value)))
        return value

    def _add_length(self, length: int) -> None:
        self._length += length
        if self._length > MAX_SCHEMA_LENGTH:
            raise TooLarge(f"the schema is past the limit of {MAX_SCHEMA_LENGTH:,} characters")

    def _resolve_reference(self, reference: str, references: tuple[str, ...]) -> Schema:
        if reference in references:
            raise UnsupportedConstraint(
                f"a recursive schema cannot be enforced: {reference} refers to itself"
            )
        try:
            target = self._resolver.lookup(reference).contents
        # The schema is not validated yet, and the resolver fails in several ways on a bad one.
        except (Unresolvable, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InvalidConstraint(
                f"the $ref {reference!r} leads to nothing in this schema"
            ) from error
        return self.inline_schema(target, reference, (*references, reference))

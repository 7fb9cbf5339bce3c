"""Validates JSON values against a schema, with formats asserted and ECMA-262 patterns."""

import json
import math
import re
from functools import lru_cache
from typing import Any

from jsonschema_rs import Draft202012Validator, ValidationError

from gelato.constraints.json_schema.dialects import ECMA
from gelato.constraints.json_schema.escaping import PatternEncoder
from gelato.constraints.json_schema.schemas import Schema
from gelato.constraints.json_schema.strings import FORMAT_PATTERNS
from gelato.constraints.regex_parser import compile_regex
from gelato.errors import InvalidConstraint

_UUID4 = re.compile(str(FORMAT_PATTERNS["uuid4"]), re.IGNORECASE)


def create_validator(schema: Schema) -> Draft202012Validator:
    """Return a validator for `schema`, which has no references.

    Raises:
        InvalidConstraint: if `schema` does not conform to the meta-schema.
    """
    try:
        return Draft202012Validator(
            schema,
            formats={"uuid4": lambda value: _UUID4.fullmatch(value) is not None},
            validate_formats=True,
            keywords={"pattern": _PatternKeyword},
            offline=True,
        )
    except ValidationError as error:
        pointer = "/".join(map(str, ["#", *error.instance_path]))
        raise InvalidConstraint(
            f"not a valid JSON schema, at {pointer}: {error.message}"
        ) from error
    except ValueError as error:
        # The library cannot represent lone surrogates or very deep nesting.
        raise InvalidConstraint(f"not a valid JSON schema: {error}") from error


def load_json(text: str) -> Any:
    """Like `json.loads`, but raise ValueError for NaN, Infinity and numbers that overflow."""
    return json.loads(text, parse_constant=_parse_finite, parse_float=_parse_finite)


def _parse_finite(literal: str) -> float:
    number = float(literal)
    if not math.isfinite(number):
        raise ValueError(f"{literal} is not a finite number")
    return number


@lru_cache(maxsize=256)
def compile_search(pattern: str) -> re.Pattern[str]:
    """Return a regex that matches the start of the JSON strings that satisfy `pattern`.

    Raises:
        InvalidConstraint, UnsupportedConstraint, TooLarge: as `parse_ecma_pattern` does.
    """
    return compile_regex('"' + PatternEncoder([ECMA]).encode_search(pattern))


class _PatternKeyword:
    """Replaces the library's `pattern`, so that validation and generation share one parser."""

    def __init__(self, parent_schema: dict[str, Any], value: Any, schema_path: Any) -> None:
        self._search = compile_search(value)

    def validate(self, instance: Any) -> None:
        if isinstance(instance, str):
            text = json.dumps(instance, ensure_ascii=False)
            if not self._search.match(text):
                raise ValueError(f"{text} does not match the pattern")

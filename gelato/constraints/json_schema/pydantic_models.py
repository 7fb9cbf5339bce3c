"""Generates the JSON schema of a pydantic model, such that every valid text passes the model."""

import re
from typing import Any

from pydantic import (
    BaseModel,
    PydanticInvalidForJsonSchema,
    PydanticUndefinedAnnotation,
    PydanticUserError,
)
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode

from gelato.constraints.json_schema.ecma_syntax import find_rust_syntax
from gelato.constraints.json_schema.pydantic_checks import refuse_hidden_checks
from gelato.constraints.json_schema.pydantic_internals import get_config_value, get_core_schema
from gelato.constraints.json_schema.schemas import Schema
from gelato.errors import InvalidConstraint, UnsupportedConstraint

_INLINE_FLAGS = {re.ASCII: "a", re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.X: "x"}
_NO_OUTER_WHITESPACE = r"\A(?!\s)(?![\s\S]*\s\Z)"


class _SchemaGenerator(GenerateJsonSchema):
    @property
    def mode(self) -> JsonSchemaMode:
        """Ignore `json_schema_mode_override`: the output is validated, not serialised."""
        return "validation"

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """Allow only a number; pydantic's default schema also allows any string."""
        return {"type": "number"}

    def str_schema(self, schema: Any) -> dict[str, Any]:
        """Add a compiled pattern's flags, and forbid whitespace that is stripped before checks."""
        result = super().str_schema(schema)
        pattern = schema.get("pattern", "")
        engine = schema.get("regex_engine", get_config_value(self, "regex_engine"))
        flags = ""
        if isinstance(pattern, re.Pattern):
            flags = "".join(name for flag, name in _INLINE_FLAGS.items() if pattern.flags & flag)
            pattern = pattern.pattern
        elif engine != "python-re" and (token := find_rust_syntax(pattern)):
            raise UnsupportedConstraint(
                f"the model's pattern {pattern!r} cannot be enforced: {token} has another "
                "meaning in pydantic's regex engine than in JSON Schema"
            )
        is_stripped = schema.get("strip_whitespace", get_config_value(self, "str_strip_whitespace"))
        if is_stripped and (pattern or result.get("minLength")):
            body = re.sub(r"^(?:\(\?[a-z]+\))+", "", pattern)
            leading_flags = pattern.removesuffix(body)
            pattern = rf"{leading_flags}{_NO_OUTER_WHITESPACE}[\s\S]*(?:{body})"
        if pattern:
            result["pattern"] = f"(?{flags}){pattern}" if flags else pattern
        return result

    def model_fields_schema(self, schema: Any) -> dict[str, Any]:
        result = super().model_fields_schema(schema)
        required = [
            name for name, field in schema["fields"].items() if self.field_is_required(field, True)
        ]
        if len(required) > len(result.get("required", ())):
            raise UnsupportedConstraint(
                f"the model's JSON schema omits one of its required fields {required}, as "
                "SkipJsonSchema does; give that field a default"
            )
        return result


def generate_model_schema(model: Any) -> Schema:
    """Return the JSON schema of the pydantic model `model`.

    Raises:
        InvalidConstraint: if `model` is not a fully defined model.
        UnsupportedConstraint: if it has a check that a schema cannot express.
    """
    model_class = model if isinstance(model, type) else type(model)
    if model is BaseModel or not issubclass(model_class, BaseModel):
        raise InvalidConstraint(f"a schema is a dict or a pydantic model, not {model!r}")
    try:
        refuse_hidden_checks(get_core_schema(model), {})
        return dict(model.model_json_schema(schema_generator=_SchemaGenerator))
    except PydanticInvalidForJsonSchema as error:
        raise UnsupportedConstraint(f"the model has no JSON schema: {error.message}") from error
    except (PydanticUserError, PydanticUndefinedAnnotation) as error:
        raise InvalidConstraint(f"not a valid pydantic model: {error.message}") from error

"""The only module that uses private attributes of pydantic, or the names of its own functions."""

import re
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

# The validator functions that accept whatever the JSON schema does, by qualified name.
_CONVERTER_NAME = re.compile(r"Secret(Str|Bytes)?\b|.*\.(path_validator|wrap_val)$")
_PUBLIC_NAMES = {"import_string": "ImportString", "val_func": "Predicate or Not"}


def get_core_schema(model: Any) -> dict[str, Any]:
    """Return the core schema of `model`, which is built first if the model has `defer_build`.

    Raises:
        pydantic.PydanticUserError: if `model` is not fully defined.
    """
    return dict(model.__pydantic_core_schema__)


def get_config_value(generator: GenerateJsonSchema, name: str) -> Any:
    """Return the setting `name` of the innermost model that `generator` is visiting."""
    return getattr(generator._config, name)


def is_converter(function: Any) -> bool:
    """Return whether the validator `function` is a built-in one that only converts its input."""
    module = str(getattr(function, "__module__", ""))
    if module.startswith("pydantic."):
        return _CONVERTER_NAME.match(_get_qualified_name(function)) is not None
    return module.startswith("pathlib")


def get_public_name(function: Any) -> str:
    """Return the name under which users know the validator `function`."""
    name = _get_qualified_name(function)
    return _PUBLIC_NAMES.get(name.rpartition(".")[2], name)


def _get_qualified_name(function: Any) -> str:
    return str(getattr(function, "__qualname__", function))

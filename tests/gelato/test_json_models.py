"""pydantic models whose JSON schema accepts more than the model does."""

import enum
import pathlib
import re
from collections.abc import Hashable, Sequence
from typing import Annotated, Literal

import pydantic
import pytest
from annotated_types import Predicate
from pydantic import AliasChoices, AliasPath, Discriminator, Field, StringConstraints, Tag
from pydantic.json_schema import SkipJsonSchema

from gelato import Json
from gelato.errors import UnsupportedConstraint
from tests.gelato.patterns import sample_texts

Size = enum.Enum("Size", {"SMALL": "s"})
Shape = enum.Enum("Shape", {"SQUARE": (1, 1)})
Tagged = Annotated[int, Tag("a")] | Annotated[str, Tag("b")]


@pytest.mark.parametrize(
    ("annotation", "name"),
    [
        (complex, "complex"),
        (type[int], "type"),
        (Hashable, "Hashable"),
        (pydantic.ImportString, "ImportString"),
        (pydantic.ByteSize, "ByteSize"),
        (pydantic.NewPath, "validate_new"),
        (Literal[b"a"], "b'a'"),
        (Literal[Size.SMALL], "Size.SMALL"),
        (Shape, r"\(1, 1\)"),
        (SkipJsonSchema[int], "SkipJsonSchema"),
        (Annotated[int, Predicate(bool)], "Predicate"),
        (Annotated[Tagged, Discriminator(str)], "discriminator str"),
        (Annotated[int, Field(validation_alias=AliasPath("a", 0))], "AliasPath"),
        (Annotated[int, Field(validation_alias=AliasChoices(AliasPath("a", 0)))], "AliasPath"),
        (Annotated[str, StringConstraints(ascii_only=True)], "ascii_only"),
        (Annotated[str, Field(pattern="^[[:alpha:]]$")], ":alpha:"),
        (Annotated[str, Field(pattern="^[a-z&&b-y]$")], "&&"),
    ],
)
@pytest.mark.parametrize("defer_build", [False, True])
def test_a_check_outside_the_schema_is_refused_by_name(annotation, name, defer_build):
    model = pydantic.create_model(
        "Model", value=annotation, __config__={"defer_build": defer_build}
    )
    with pytest.raises(UnsupportedConstraint, match=name):
        Json(model)


@pytest.mark.parametrize(
    ("annotation", "config"),
    [
        (tuple[pathlib.Path, pydantic.SecretStr, pydantic.Secret[int], Sequence[Size]], {}),
        (pydantic.JsonValue, {}),
        (Annotated[str, Field(pattern=re.compile("^[^a-z] b$", re.IGNORECASE | re.VERBOSE))], {}),
        (Annotated[str, StringConstraints(strip_whitespace=True, pattern="(?i)^.a.$")], {}),
        (Annotated[str, Field(min_length=2, max_length=3)], {"str_strip_whitespace": True}),
        (Annotated[int, Field(validation_alias=AliasChoices(AliasPath("a", 0), "b"))], {}),
        (Annotated[int, Field(validation_alias=AliasPath("a", 0))], {"validate_by_name": True}),
        (
            Annotated[int, Field(serialization_alias="b")],
            {"json_schema_mode_override": "serialization"},
        ),
    ],
)
def test_generated_texts_pass_the_model(annotation, config):
    model = pydantic.create_model("Model", value=annotation, __config__=config)
    for text in sample_texts(Json(model), 40):
        assert isinstance(model.model_validate_json(text), model)

"""The modules that wrap a dependency's private API. A failure here means that the API changed."""

import pathlib
import re

import pydantic
import pytest
from pydantic.json_schema import GenerateJsonSchema
from tokenizers import pre_tokenizers

from gelato.constraints.json_schema import layout, pydantic_internals
from gelato.constraints.regex_parser import parse_regex
from gelato.constraints.regex_syntax import (
    Alternation,
    Anchor,
    AnchorKind,
    CharacterSet,
    Lookahead,
    Lookbehind,
    Repeat,
)
from gelato.tokenization.byte_level import decode_byte_level_token

A = CharacterSet(0, ((97, 97),))
DOT = CharacterSet(0, is_dot=True)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("(a)(?:.)", [A, DOT]),
        ("[^a]", [A._replace(is_negated=True)]),
        (r"[^a-c\d\W_]", [CharacterSet(0, ((97, 99), (95, 95)), "dW", is_negated=True)]),
        (r"\S", [CharacterSet(0, categories="S")]),
        ("a|.|", [Alternation(((A,), (DOT,), ()))]),
        ("a{2,3}?.*", [Repeat((A,), 2, 3), Repeat((DOT,), 0, None)]),
        ("(?!a.)(?<=a)", [Lookahead((A, DOT), False), Lookbehind(A, True)]),
        ("(?!)", [Alternation(())]),
        ("$(?m:$)", [Anchor(AnchorKind.DOLLAR, 0), Anchor(AnchorKind.LINE_END, 0)]),
        ("(?ia)a(?u-i:a)", [A._replace(flags=re.IGNORECASE | re.ASCII), A]),
    ],
)
def test_regex_syntax_trees(pattern, expected):
    assert parse_regex(pattern) == tuple(expected)


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        (
            layout.build_object_pattern({'"a"': "1", '"P0"': "2"}, ['"P0"']),
            ['{"P0":2}', '{\n  "a": 1,\n  "P0": 2\n}'],
            ['{"a":1}', '{"P0":2,"a":1}', '{"P0" :2}'],
        ),
        (
            layout.build_object_pattern({'"a"': "1", '"b"': "2"}, []),
            ["{}", '{"b":2}', '{"a":1, "b":2}'],
            ['{,"b":2}', '{"a":1"b":2}', '{"X":"X"}'],
        ),
        (layout.build_map_pattern("1"), ["{}", '{"x":1, "y": 1}'], ['{"x":2}', "{x:1}"]),
        (layout.build_array_pattern("1", 1, 2), ["[1]", "[1, 1]"], ["[]", "[1,1,1]", "[1 ,1]"]),
        (layout.build_tuple_pattern(["1"], "2", 0, 2), ["[1]", "[1,2]"], ["[2]", "[1,2,2]"]),
    ],
    ids=["required", "optional", "map", "array", "tuple"],
)
def test_json_layouts(pattern, valid, invalid):
    assert [text for text in valid + invalid if re.fullmatch(pattern, text)] == valid


def test_the_core_schema_of_a_deferred_model_is_built():
    model = pydantic.create_model("Model", value=int, __config__={"defer_build": True})
    assert pydantic_internals.get_core_schema(model)["cls"] is model


def test_the_generator_sees_the_config_of_the_model():
    class Generator(GenerateJsonSchema):
        def str_schema(self, schema):
            return {"const": pydantic_internals.get_config_value(self, "regex_engine")}

    model = pydantic.create_model("Model", value=str, __config__={"regex_engine": "python-re"})
    schema = model.model_json_schema(schema_generator=Generator)
    assert schema["properties"]["value"]["const"] == "python-re"


def test_built_in_validators_are_recognized():
    core_schema = pydantic_internals.get_core_schema(pydantic.RootModel[pydantic.ImportString])
    function = core_schema["schema"]["function"]["function"]
    assert pydantic_internals.get_public_name(function) == "ImportString"
    assert not pydantic_internals.is_converter(function)
    assert pydantic_internals.is_converter(pathlib.Path)


def test_byte_level_tokens_decode_to_their_bytes():
    text = "".join(map(chr, range(0x100))) + "東😨"
    encoder = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((name, _),) = encoder.pre_tokenize_str(text)
    assert decode_byte_level_token(name) == text.encode()
    assert decode_byte_level_token("東") is None

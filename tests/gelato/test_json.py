"""JSON schemas, against the jsonschema package and pydantic."""

import datetime
import enum
import itertools
import json
import math
import random
import re
import sys
import uuid
from contextlib import nullcontext
from decimal import Decimal
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from gelato import Contains, Json, TooLarge, Unsatisfiable
from gelato.constraints.json_schema import combinators
from gelato.errors import InvalidConstraint, UnsupportedConstraint
from tests.gelato.patterns import compile_format, is_match, sample_texts

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
EMAIL = {"type": "string", "format": "email"}
LONGEST_HOST = "-".join("a" * 20) + ".abcdefghijkl" * 3
SCHEMAS = [
    {},
    {"type": ["string", "null"], "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": "a|b", "maxLength": 3},
    {"type": "string", "pattern": r'^[A-Z]:\\"[^x]+$'},
    {"enum": ["é\n", 1.5, {"a": [None]}, 'q"', "P0", "~"]},
    {"type": "integer", "enum": [1, "1", 7], "maximum": 5},
    {"properties": {'a"b': INTEGER, "P1": STRING, "~:~": False}, "required": ["zz"]},
    {"type": "object", "properties": {"a": INTEGER, "b": {"type": "boolean"}, "c": {"const": 0}}},
    {"type": "object", "additionalProperties": {"type": "number", "exclusiveMinimum": 0}},
    {"type": "object", "additionalProperties": False},
    {"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3},
    {"type": "array", "items": INTEGER, "maxItems": 1},
    {"type": "array", "items": False},
    {"type": "array", "prefixItems": [STRING, INTEGER], "minItems": 3},
    {"type": "array", "prefixItems": [STRING, INTEGER], "maxItems": 1},
    {"type": "array", "prefixItems": [STRING], "items": INTEGER, "maxItems": 3},
    {"allOf": [{"type": "number", "minimum": 2}, {"type": "integer", "minimum": 1, "maximum": 4}]},
    {
        "allOf": [
            {"properties": {"a": INTEGER}, "additionalProperties": False},
            {"properties": {"b": {}}},
        ]
    },
    {"type": "string", "anyOf": [{"maxLength": 1}, {"pattern": "^ab"}, INTEGER]},
    {"oneOf": [STRING, {"type": "array", "items": {"$ref": "#/$defs/n"}}], "$defs": {"n": INTEGER}},
    {"$ref": "#/definitions/n", "maximum": -3, "definitions": {"n": INTEGER}},
]


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    weight: float = Field(gt=0, lt=100.5)


class Owner(BaseModel):
    name: str = Field(min_length=1, max_length=5)
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    colour: Colour | None = None
    position: tuple[int, str]
    notes: dict[str, Any]


class FormattedValues(BaseModel):
    date_value: datetime.date
    timestamp: datetime.datetime
    time_value: datetime.time
    duration: datetime.timedelta
    key: uuid.UUID
    other: pydantic.UUID4
    site: pydantic.HttpUrl
    price: Decimal


@pytest.mark.parametrize("schema", SCHEMAS, ids=str)
def test_generated_texts_are_valid(schema):
    constraint = Json(schema)
    validator = jsonschema.Draft202012Validator(schema)
    for text in sample_texts(constraint, 100):
        validator.validate(json.loads(text))
        assert constraint.holds(text)


@pytest.mark.parametrize("model", [Owner, FormattedValues])
def test_generated_texts_pass_pydantic(model):
    for text in sample_texts(Json(model), 150):
        assert isinstance(model.model_validate_json(text), model)


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_standard_layouts_can_be_generated(indent):
    value = {
        "name": "Zoë",
        "pet": {"kind": "cat", "lives": 9},
        "position": [1, "x"],
        "notes": {"a": 1},
    }
    machine = compile_format(Json(Owner))
    assert is_match(machine, json.dumps(value, indent=indent, ensure_ascii=False))
    assert is_match(machine, json.dumps(value, separators=",:", ensure_ascii=False))


@settings(max_examples=150)
@given(st.integers())
def test_bounds_on_numbers_are_exact(seed):
    rng = random.Random(seed)

    def generate_number():
        return round(rng.uniform(-1, 1) * rng.choice([1, 12, 1100]), rng.choice([None, 1, 2]))

    keywords = [
        rng.choice(["minimum", "exclusiveMinimum"]),
        rng.choice(["maximum", "exclusiveMaximum"]),
    ]
    values = sorted([generate_number(), generate_number()])
    bounds = dict(rng.sample(list(zip(keywords, values, strict=True)), rng.randint(1, 2)))
    schema = {"type": rng.choice(["integer", "number"]), **bounds}
    pattern = Json(schema).get_pattern(exact=True)
    validator = jsonschema.Draft202012Validator(schema)
    boundary_values = [
        round(bound + step, 2) for bound in bounds.values() for step in (-1, -0.01, 0, 0.01, 1)
    ]
    for value in [
        0,
        *boundary_values,
        *map(round, boundary_values),
        *(generate_number() for _ in range(40)),
    ]:
        if schema["type"] == "number" or isinstance(value, int):
            expected = validator.is_valid(value)
            assert bool(re.fullmatch(pattern, str(value))) == expected, (schema, value)


def test_an_exclusive_bound_holds_after_rounding():
    pattern = Json({"type": "number", "exclusiveMaximum": 1}).get_pattern(exact=True)
    assert not re.fullmatch(pattern, "0." + "9" * 20)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "number"},
        {"type": "integer"},
        {"type": "number", "minimum": 0},
        {"type": "number", "minimum": 1e308},
        {"type": "number", "maximum": sys.float_info.max},
    ],
    ids=str,
)
def test_numbers_that_overflow_are_not_generated(schema):
    pattern = Json(schema).get_pattern(exact=True)
    overflowing = ["600045E+5336829", "2e+308", "99e+307", "9" * 309, "-" + "9" * 309 + ".5"]
    assert all(math.isinf(float(text)) for text in overflowing)
    assert not any(re.fullmatch(pattern, text) for text in overflowing)
    assert re.fullmatch(pattern, str(max(2**64, int(schema.get("minimum", 0)) + 1)))


@given(st.floats(-9e307, 9e307))
def test_a_finite_float_can_be_generated(value):
    assert re.fullmatch(Json({"type": "number"}).get_pattern(exact=True), json.dumps(value))


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("date", "2024-02-29", "2023-02-29"),
        ("time", "23:59:01+02:00", "24:00:00Z"),
        ("date-time", "2024-02-29t10:00:00.5Z", "2024-02-29T10:00:00"),
        ("duration", "P1Y2M3DT4H", "P1H"),
        ("email", "a+b@mail.example", "a b@mail.example"),
        ("hostname", "Mail-1.example", "a" * 64 + ".example"),
        ("ipv4", "192.0.2.1", "192.0.2.256"),
        ("uri", "urn:isbn:0451450523", "/relative/path"),
        ("uuid", str(uuid.NAMESPACE_DNS), uuid.NAMESPACE_DNS.hex),
        ("uuid4", str(uuid.UUID(int=2**127, version=4)).upper(), str(uuid.NAMESPACE_DNS)),
    ],
)
def test_formats_are_asserted(name, valid, invalid):
    constraint = Json({"type": "string", "format": name})
    assert constraint.holds(json.dumps(valid))
    for text in map(json.dumps, [invalid, "not one !"]):
        assert not constraint.holds(text)
        assert not re.fullmatch(constraint.get_pattern(exact=True), text)
    assert all(map(constraint.holds, sample_texts(constraint, 20)))
    enum_pattern = Json({"enum": [valid, invalid], "format": name}).get_pattern(exact=True)
    assert [bool(re.fullmatch(enum_pattern, json.dumps(x))) for x in (valid, invalid)] == [
        True,
        False,
    ]


def create_tagged_object(tag):
    return {"type": "object", "properties": {"tag": tag}, "required": ["tag"]}


@pytest.mark.parametrize("wrap", [dict, create_tagged_object])
def test_one_of_is_not_checked_pairwise(wrap, monkeypatch):
    comparisons = []
    monkeypatch.setattr(
        combinators, "_are_disjoint", lambda *pair: comparisons.append(pair) or True
    )
    constraint = Json({"oneOf": [wrap({"const": f"w{index}"}) for index in range(1500)]})
    assert not comparisons
    assert constraint.holds(json.dumps("w1499" if wrap is dict else {"tag": "w1499"}))


def test_one_of_is_refused_exactly_when_branches_overlap():
    values = [1, 1.0, True, "1", [1], [True], {"a": 1, "b": 2}, {"b": 2.0, "a": 1}, None]
    branches = [*({"const": value} for value in values), {"enum": [1, 1.0, "x"]}, INTEGER, STRING]
    for pair in itertools.combinations(branches, 2):
        intersection = jsonschema.Draft202012Validator({"allOf": list(pair)})
        overlaps = any(map(intersection.is_valid, [*values, "x"]))
        for schemas in list(pair), list(map(create_tagged_object, pair)):
            with pytest.raises(UnsupportedConstraint, match="oneOf") if overlaps else nullcontext():
                Json({"oneOf": schemas})


class Tree(BaseModel):
    children: list["Tree"]


class Even(BaseModel):
    number: int

    @pydantic.field_validator("number")
    @classmethod
    def is_even(cls, number):
        return number


class FutureEvent(BaseModel):
    date_value: pydantic.FutureDate


@pytest.mark.parametrize(
    ("schema", "name"),
    [
        (Tree, "recursive"),
        ({"items": {"$ref": "#"}}, "recursive"),
        (Even, "is_even"),
        (FutureEvent, "now_op"),
        (pydantic.RootModel[dict[int, str]], "keys"),
        (pydantic.RootModel[pydantic.NaiveDatetime], "time zones"),
        (
            {"properties": {"a": {"type": "integer", "multipleOf": 3}}},
            "'multipleOf', at #/properties/a",
        ),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "maxLenght": 3}, "maxLenght"),
        ({"type": "string", "format": "isbn"}, "isbn"),
        ({"type": "string", "pattern": r"(a)\1"}, "back-reference"),
        ({"type": "string", "pattern": "^[[:alpha:]]+$"}, "#/pattern: .* POSIX class"),
        ({"type": "string", "format": "email", "minLength": 65}, "minLength 65"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        ({"allOf": [{"pattern": "a"}, {"pattern": "b"}]}, "pattern"),
    ],
)
def test_unsupported_features_are_refused_by_name(schema, name):
    with pytest.raises(UnsupportedConstraint, match=name):
        Json(schema)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"$ref": "other.json"}, "other.json"),
        ({"type": "text"}, "not a valid"),
        ({"properties": []}, "not a valid"),
        ({"$defs": 3, "$ref": "#/$defs/a"}, "leads to nothing"),
        ("{'type': 'string'}", "not JSON"),
        (int, "dict or a pydantic model"),
    ],
)
def test_malformed_schemas_are_refused(schema, message):
    with pytest.raises(InvalidConstraint, match=message):
        Json(schema)


def test_a_schema_that_doubles_at_each_level_is_refused():
    levels = {str(i): {"prefixItems": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(40)}
    with pytest.raises(TooLarge, match="limit"):
        Json({"$ref": "#/$defs/0", "$defs": {**levels, "40": INTEGER}})


def test_repeated_references_count_towards_the_length_limit():
    schema = {"anyOf": [{"$ref": "#/$defs/a"}] * 200, "$defs": {"a": {"const": "a" * 10_000}}}
    with pytest.raises(TooLarge, match="schema is past the limit of 1,000,000 characters"):
        Json(schema)


def test_one_of_compares_deep_branches_in_linear_time():
    branch = INTEGER
    for _ in range(40):
        branch = create_tagged_object(branch)
    with pytest.raises(UnsupportedConstraint, match="oneOf"):
        Json({"oneOf": [branch, branch]})


@pytest.mark.parametrize(
    ("name", "typical", "longest"),
    [
        ("email", "Jane.Doe+1@mail-2.example.co.uk", ".".join("a" * 24) + "@" + LONGEST_HOST),
        ("hostname", "mail-2.example.com", LONGEST_HOST),
    ],
)
def test_addresses_in_a_counted_array_are_valid_and_take_few_states(name, typical, longest):
    constraint = Json({"type": "array", "items": {**STRING, "format": name}, "maxItems": 10})
    machine = compile_format(constraint)
    assert len(machine.table) < 10 * 140
    assert all(map(constraint.holds, sample_texts(constraint, 20)))
    for addresses, expected in ([typical] * 10, True), ([longest], True), ([typical] * 11, False):
        text = json.dumps(addresses)
        assert is_match(machine, text) == constraint.holds(text) == expected


@pytest.mark.parametrize("keywords", [{"maxLength": 9}, {"minLength": 8}, {"pattern": "^x"}])
def test_addresses_in_a_counted_array_keep_their_other_keywords(keywords):
    pattern = Json({"items": EMAIL | keywords, "maxItems": 10}).get_pattern(exact=True)
    assert re.fullmatch(pattern, '["xyz@ab.cd"]')
    assert not re.fullmatch(pattern, '["a@b.cd", "abcdef@gh.ij"]')


def test_holds_accepts_any_layout():
    constraint = Json(Cat)
    assert constraint.holds('\n{ "lives" : 3, "kind": "c\\u0061t", "more": 1 } ')
    assert not any(map(constraint.holds, ['{"kind": "cat", "lives": 0}', '{"kind"', ""]))
    assert not any(map(Json({"type": "number"}).holds, ["NaN", "1e999", "[" * 10**6]))
    with pytest.raises(UnsupportedConstraint, match="negation"):
        ~constraint  # noqa: B018


@pytest.mark.parametrize("budget", [60, 75, 120])
def test_generated_json_validates_within_the_budget(toy, budget):
    constraint = Json(Owner) & Contains("mat") if budget > 75 else Json(Cat)
    model = Owner if budget > 75 else Cat
    results = toy.generate(constraint, n=4, max_new_tokens=budget, do_sample=True, seed=0)
    texts = [result.text for result in results]
    inputs = toy.tokenizer(["a", "the cat"], return_tensors="pt", padding=True)
    processor = toy.processor(constraint, inputs, budget)
    rows = toy.model.generate(
        **inputs, max_new_tokens=budget, num_beams=2, logits_processor=[processor]
    )
    texts += toy.tokenizer.batch_decode(
        rows[:, inputs.input_ids.shape[1] :], skip_special_tokens=True
    )
    assert all(isinstance(model.model_validate_json(text), model) for text in texts)
    assert budget <= 75 or all("mat" in text.lower() for text in texts)


def test_a_budget_too_small_is_refused(toy):
    with pytest.raises(Unsatisfiable, match="needs at least"):
        toy.generate(Json(Cat), max_new_tokens=8)


def test_many_optional_members_and_high_limits_stay_small():
    members = {f"key{index}": INTEGER for index in range(100)}
    members["list"] = {"type": "array", "items": {"const": 1}, "maxItems": 10**6}
    members["text"] = {**STRING, "maxLength": 65535}
    machine = compile_format(Json({"properties": members}))
    for value in {}, {"key7": 1}, {"key0": 1, "key99": 2, "list": [1, 1], "text": "a" * 999}:
        assert is_match(machine, json.dumps(value))
    assert not any(is_match(machine, text) for text in ('{,"key1":1}', '{"key1":1"key2":1}'))

"""`Constraint.to_dict` and `parse_constraint`."""

import json
import random
import re
import socket
from collections import Counter
from functools import reduce
from typing import Literal

import pydantic
import pytest

from gelato import (
    Contains,
    EndsWith,
    Infill,
    InOrder,
    Json,
    Regex,
    Sentences,
    Template,
    Words,
    parse_constraint,
)
from gelato.compiler.compiler import Compiler
from gelato.constraints import All, AnyOf, Not
from gelato.constraints.traversal import iterate_leaves
from gelato.errors import InvalidConstraint, TooLarge, UnsupportedConstraint, UserError
from gelato.limits import MAX_SERIALIZED_LENGTH
from tests.gelato.fuzzing import mutate_value
from tests.gelato.patterns import generate_pattern
from tests.gelato.toys import make_vocabulary

pytestmark = pytest.mark.filterwarnings("ignore:Possible .*set:FutureWarning")

CAT = {"type": "contains", "words": ["cat"]}
TEXTS = [
    "",
    "a",
    "A\n",
    "cat",
    "Cats ran.",
    "a dog é cat!",
    "The cat ran. It sat.",
    "[1]",
    '"a\\ncat"',
]
TEXTS += ['{"name": "CAT", "owner": {"kind": "a"}}', '{"name": "dog", "owner": null}', "The é ran."]


class Owner(pydantic.BaseModel):
    kind: Literal["a", "b"]


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(pattern=re.compile("^cat$", re.IGNORECASE))
    owner: Owner | None = None


SCHEMAS = [
    Pet,
    True,
    False,
    '{"type": "string", "title": "x"}',
    {"properties": {"z": False, "a": {"const": None}, "type": {"minimum": 0.1}}},
    {"$ref": "#/$defs/list", "maxItems": 2, "$defs": {"list": {"items": {"enum": [1, 2.0]}}}},
]


@pytest.fixture(scope="module")
def constraints():
    schemas = list(map(Json, SCHEMAS))
    return [generate_constraint(random.Random(seed), schemas) for seed in range(150)]


def generate_leaf(rng, schemas):
    words = rng.sample(["cat", "run", "é", "a  dog"], 2)
    flags = rng.choice([0, re.IGNORECASE, re.ASCII | re.DOTALL, re.MULTILINE])
    inflect = rng.random() < 0.3
    low = rng.randint(1, 2)
    return rng.choice(
        [
            Contains(*words, inflect=inflect, at_word=rng.choice([None, 2])),
            InOrder(words[0], words, Contains("cat", at_word=low), inflect=inflect),
            InOrder(Contains(*words)),
            EndsWith(".", words[0]),
            Words(low - 1, rng.choice([None, 3, 10**20])),
            Sentences(low),
            Regex(generate_pattern(rng, 1), flags),
            Regex(re.compile("(?x) c a t .*", flags)),
            Template("The ___ ran.", rng.choice([None, low, (low, 3)])),
            Infill("."),
            rng.choice(schemas),
        ]
    )


def generate_constraint(rng, schemas, depth=3):
    if not depth or rng.random() < 0.3:
        return generate_leaf(rng, schemas)
    left, right = (generate_constraint(rng, schemas, depth - 1) for _ in range(2))
    candidates = [left & right, left | right, Infill(" ran.", left)]
    if not any(isinstance(leaf, Json | Infill) for leaf in iterate_leaves(left)):
        candidates += [~left, ~left & right]
    return rng.choice(candidates)


def test_every_constraint_survives_a_round_trip(constraints):
    verdicts = Counter()
    for constraint in constraints:
        text = json.dumps(constraint.to_dict(), allow_nan=False)
        assert json.loads(text) == constraint.to_dict()
        parsed = parse_constraint(json.loads(text))
        assert parsed == constraint == parse_constraint(text)
        assert hash(parsed) == hash(constraint)
        assert repr(parsed) == repr(constraint)
        expected = list(map(constraint.holds, TEXTS))
        assert list(map(parsed.holds, TEXTS)) == expected
        verdicts.update(expected)
    assert min(verdicts[True], verdicts[False]) > 150
    assert set(map(type, constraints)) == {
        *(All, AnyOf, Not, Contains, InOrder, EndsWith),
        *(Words, Sentences, Regex, Template, Json, Infill),
    }


def test_a_compiled_constraint_serializes_as_its_source():
    source = Contains("a", "b")
    compiled = Compiler(make_vocabulary("ab ")).compile_constraint(source)
    assert parse_constraint(compiled.to_dict()) == source
    for combine in (lambda x: ~x, lambda x: x & Words(1), InOrder, lambda x: Infill(".", x)):
        assert parse_constraint(combine(compiled).to_dict()) == combine(source)


def test_member_order_is_preserved():
    first, second = (Json({"properties": dict.fromkeys(names, True)}) for names in ("za", "az"))
    parsed = parse_constraint(json.dumps(first.to_dict()))
    assert parsed != second
    assert parsed.get_pattern(exact=True) == first.get_pattern(exact=True)
    assert parsed.get_pattern(exact=True) != second.get_pattern(exact=True)


def test_the_dict_does_not_alias_the_constraint():
    constraint = Json({"enum": [1]})
    constraint.to_dict()["schema"]["enum"].append(2)
    assert not constraint.holds("2")


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (CAT | {"inflect": None}, Contains("cat")),
        ({"type": "words", "low": 3}, Words(3)),
        ({"type": "all", "parts": [CAT]}, Contains("cat")),
        ({"type": "not", "part": {"type": "not", "part": CAT}}, Contains("cat")),
        ({"type": "in_order", "items": ["a", ["b", "c"], CAT]}, InOrder("a", ["b", "c"], "cat")),
        ({"type": "template", "text": "___", "words": 2}, Template("___", 2)),
    ],
)
def test_shorthands(data, expected):
    assert parse_constraint(data) == expected


@pytest.mark.parametrize(
    ("data", "error_class", "message"),
    [
        (None, InvalidConstraint, " has type null; expected object"),
        ({"type": ["all"]}, InvalidConstraint, ".type is ['all']; expected one of"),
        (CAT | {"word": "a"}, InvalidConstraint, " has the unknown field 'word'"),
        (CAT | {"words": None}, InvalidConstraint, ".words is missing"),
        (CAT | {"words": []}, InvalidConstraint, ".words is empty"),
        (CAT | {"words": "cat"}, InvalidConstraint, ".words has type string; expected array"),
        (CAT | {"words": ["a", 1]}, InvalidConstraint, ".words[1] has type integer"),
        (CAT | {"words": ["a" * 1001]}, TooLarge, ": a string in Contains is over"),
        ({"type": "words", "low": True}, InvalidConstraint, ".low has type boolean"),
        ({"type": "words", "low": 3, "high": 2}, InvalidConstraint, ": the upper bound"),
        ({"type": "in_order", "items": [Words(1).to_dict()]}, InvalidConstraint, ".items[0].type"),
        ({"type": "template", "text": "___", "words": [1]}, InvalidConstraint, ": words has 1"),
        ({"type": "regex", "pattern": "a", "flags": re.DEBUG}, InvalidConstraint, ": flags is"),
        ({"type": "regex", "pattern": "a", "flags": re.LOCALE}, InvalidConstraint, ": flags is"),
        ({"type": "regex", "pattern": "a", "flags": -1}, InvalidConstraint, ": flags is"),
        ({"type": "regex", "pattern": r"(a)\1"}, UnsupportedConstraint, ": the pattern has a back"),
        ({"type": "json", "schema": "schema.json"}, InvalidConstraint, ".schema has type string"),
        ({"type": "not", "part": Infill(".").to_dict()}, UnsupportedConstraint, ": the negation"),
    ],
)
def test_errors_name_the_path(data, error_class, message, capsys):
    with pytest.raises(error_class, match="^" + re.escape(f"constraint.parts[1]{message}")):
        parse_constraint({"type": "any", "parts": [CAT, data]})
    assert not capsys.readouterr().out


def test_mutated_data_is_parsed_or_raises_a_user_error(constraints):
    rng = random.Random(0)
    messages = []
    for constraint in constraints * 3:
        try:
            parsed = parse_constraint(json.dumps(mutate_value(rng, constraint.to_dict())))
        except UserError as error:
            messages.append(str(error))
        else:
            assert parse_constraint(parsed.to_dict()) == parsed
    assert 100 < len(messages) < 3 * len(constraints) - 20
    assert all(message.encode().startswith(b"constraint") for message in messages)


@pytest.mark.parametrize(
    "create_data",
    [
        lambda: " " * (MAX_SERIALIZED_LENGTH + 1),
        lambda: CAT | {"words": ["cat"] * MAX_SERIALIZED_LENGTH},
        lambda: {"type": "regex", "pattern": "a" * MAX_SERIALIZED_LENGTH},
        lambda: {"type": "words", "low": -(10**5000)},
        lambda: reduce(lambda part, _: {"type": "not", "part": part}, range(200), CAT),
        lambda: reduce(lambda part, _: {"type": "all", "parts": [part] * 2}, range(50), CAT),
        lambda: {"type": "any", "parts": [{"type": "json", "schema": {}}] * 33},
        lambda: "[" * 1000 + "]" * 1000,
    ],
)
def test_oversized_data_is_refused(create_data):
    with pytest.raises(TooLarge, match=r"^constraint .*limit"):
        parse_constraint(create_data())


def test_a_message_is_short_and_encodable():
    with pytest.raises(UnsupportedConstraint, match=r"cannot be enforced$") as error:
        parse_constraint({"type": "json", "schema": {"properties": {"\ud800" * 9999: {"x": 1}}}})
    assert len(str(error.value).encode()) < 600


def test_references_are_never_fetched(tmp_path):
    path = tmp_path / "schema.json"
    path.write_text('{"type": "integer"}')
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        for reference in str(path), path.as_uri(), url:
            with pytest.raises(InvalidConstraint, match="leads to nothing"):
                parse_constraint({"type": "json", "schema": {"$ref": reference}})
            schema = {"$schema": reference, "$id": reference}
            assert parse_constraint({"type": "json", "schema": schema}).holds('"not an integer"')
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()

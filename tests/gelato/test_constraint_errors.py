"""Malformed arguments of constraints raise a `UserError`, never another exception."""

import random
import re
from collections import Counter
from collections.abc import Callable
from functools import reduce

import pydantic
import pytest

from gelato import Contains, EndsWith, Infill, InOrder, Json, Regex, Sentences, Template, Words
from gelato.errors import InvalidConstraint, TooLarge, UnsupportedConstraint, UserError
from tests.gelato.fuzzing import (
    generate_pattern_text,
    generate_schema,
    generate_value,
    mutate_value,
)
from tests.gelato.patterns import compile_format

pytestmark = pytest.mark.filterwarnings("ignore:Possible .*set:FutureWarning")

CLASSES = [Contains, EndsWith, Infill, InOrder, Regex, Sentences, Template, Words]


def create_from_arguments(rng):
    return rng.choice(CLASSES)(*(generate_value(rng, 1) for _ in range(rng.randint(1, 2))))


def create_template(rng):
    return Template("a ___", generate_value(rng, 1))


def create_regex(rng):
    constraint = Regex(generate_pattern_text(rng), rng.choice([0, 0, 1 << rng.randrange(10)]))
    compile_format(constraint)
    return constraint


def create_string_schema(rng):
    return Json({"pattern": generate_pattern_text(rng)})


def create_schema(rng):
    return Json(generate_schema(rng))


def create_mutated_schema(rng):
    return Json(mutate_value(rng, generate_schema(rng)))


@pytest.mark.parametrize(
    "create_constraint",
    [
        create_from_arguments,
        create_template,
        create_regex,
        create_string_schema,
        create_schema,
        create_mutated_schema,
    ],
)
def test_random_arguments_are_accepted_or_raise_a_user_error(create_constraint):
    outcomes = Counter()
    for seed in range(150):
        try:
            outcomes[type(create_constraint(random.Random(seed)).holds('"a"'))] += 1
        except UserError:
            outcomes[UserError] += 1
    assert outcomes.keys() == {bool, UserError}


class Undefined(pydantic.BaseModel):
    value: "Missing"  # noqa: F821


def nest_arrays(depth):
    return reduce(lambda item, _: {"items": item}, range(depth), {"type": "null"})


@pytest.mark.parametrize(
    ("create_constraint", "error_class", "message"),
    [
        (lambda: Regex("a", re.DEBUG), InvalidConstraint, "flags is 0x80"),
        (lambda: Regex("a", re.ASCII | re.UNICODE), InvalidConstraint, "incompatible"),
        (lambda: Regex("a", "i"), InvalidConstraint, "flags has type str"),
        (lambda: Regex("a{99999999999}"), TooLarge, "limit"),
        (lambda: Template("___", (1, 2, 3)), InvalidConstraint, "words has 3 items"),
        (lambda: Json(Undefined), InvalidConstraint, "not fully defined"),
        (lambda: Json(pydantic.BaseModel), InvalidConstraint, "pydantic model"),
        (lambda: Json(pydantic.RootModel[Callable]), UnsupportedConstraint, "no JSON schema"),
        (lambda: Json({"const": "\ud800"}), InvalidConstraint, "not a valid JSON schema"),
        (lambda: Json({"minItems": 2**64}), TooLarge, "minItems"),
        (lambda: Json({"minimum": 10**4000}), TooLarge, "limit"),
        (lambda: Json(nest_arrays(5000)), TooLarge, "nested"),
        (lambda: Json({"oneOf": [{"type": "object"}] * 300}), TooLarge, "pairs of branches"),
    ],
)
def test_each_error_has_its_class(create_constraint, error_class, message):
    with pytest.raises(error_class, match=message):
        create_constraint()

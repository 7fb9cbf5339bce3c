"""A schema's `pattern`, against the regress ECMA-262 engine, pydantic's engine and `re`."""

import json
import random
import re
from typing import Annotated

import pydantic
import pytest
import regress

from gelato import Json
from tests.gelato.patterns import compile_format, generate_pattern, is_match

CATEGORIES = [rf"\{letter}" for letter in "wWdDsS"]
ATOMS = [*'an"./', *CATEGORIES, r"\\", r"\n", "[^a]", "[!-a]", r"[^\W\d]", r"[\w\W]"]
ANCHORS = ["^", "$", r"\b", '(?<=")', r"(?<!\w)", r"(?<=\n)"]
# The dialects agree on these, except that Python's `$` also matches before a final newline.
COMMON_CHARACTERS = 'anA1 "\\/\n\t\b'
DIALECT_SPECIFIC_CHARACTERS = "é\u0663\u0301²\r\x1c\x85\u2028\ufeff\u212a😨"


def create_constraint(pattern):
    return Json({"type": "string", "pattern": pattern})


def dump_json(value):
    return json.dumps(value, ensure_ascii=False)


def matches_ecma(pattern, value):
    return regress.Regex(pattern, "u").find(value) is not None


# The seeds are fixed, because regress takes seconds or more on a few generated patterns.
@pytest.mark.parametrize("seed", range(80))
def test_patterns_have_their_ecma_meaning(seed):
    rng = random.Random(seed)
    pattern = generate_pattern(rng, 2, ATOMS, [f"(?:{anchor})" for anchor in ANCHORS], "ism")
    constraint = create_constraint(pattern)
    machine = compile_format(constraint)
    for characters in COMMON_CHARACTERS, COMMON_CHARACTERS + DIALECT_SPECIFIC_CHARACTERS:
        for _ in range(40):
            value = "".join(rng.choices(characters, k=rng.randint(0, 4)))
            expected = matches_ecma(pattern, value)
            assert constraint.holds(json.dumps(value)) == expected, (pattern, value)
            is_portable = expected and re.search(pattern, value) is not None
            if is_match(machine, dump_json(value)):
                assert is_portable, (pattern, value)
            elif characters == COMMON_CHARACTERS and not ("$" in pattern and value.endswith("\n")):
                assert not is_portable, (pattern, value)


@pytest.mark.parametrize(
    "pattern", [r"^\W$", r"^\D$", r"^\S$", r"^\s$", r"^[^\w]$", r"^a\b.$", "(?i)^[^ik]$", "(?i)^i$"]
)
def test_generated_strings_pass_pydantic(pattern):
    model = pydantic.RootModel[Annotated[str, pydantic.Field(pattern=pattern)]]
    regex = re.compile(Json(model).get_pattern(exact=True))
    characters = [
        *map(chr, range(0x400)),
        *DIALECT_SPECIFIC_CHARACTERS,
        "\u203f",
        "\u24b6",
        "\u200d",
    ]
    values = [prefix + character for prefix in ("", "a") for character in characters]
    accepted = [value for value in values if regex.fullmatch(dump_json(value))]
    assert accepted
    assert [model.model_validate_json(dump_json(value)).root for value in accepted] == accepted


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        (r"^\d{5}$", "12345", "1234\u0663"),
        (r"^\w+$", "Zoe", "Zoë"),
        ("^a$", "a", "a\n"),
        ("^.*$", 'say "hi" now\\\t\f', "a\rb"),
        ("^a", 'a"', '"a'),
        (r"\bcat\b", 'é\ncat"', "\\ncat"),
        (r"^[\w\W]$", "é", ""),
        ("^[^]$", "\n", "ab"),
        ("a[]|b", "b", "a"),
        (r"^\cJ\u{1F628}[\uD83D\uDE28]$", "\n😨😨", "cJ😨😨"),
        (r"^\x1b\[$", "\x1b[", "\x1a["),
        ("^[[&&~~+--]$", ",", "."),
    ],
)
def test_ecma_syntax_and_json_escapes(pattern, valid, invalid):
    constraint = create_constraint(pattern)
    machine = compile_format(constraint)
    for value, expected in (valid, True), (invalid, False):
        assert matches_ecma(pattern, value) == expected
        assert constraint.holds(json.dumps(value)) == expected
        assert is_match(machine, dump_json(value)) == expected


@pytest.mark.parametrize("pattern", [r"(?i)\A(?P<x>A)\-b{,2}\Z", r"^[^]b]\-b$"])
def test_python_only_syntax_keeps_its_meaning(pattern):
    constraint = create_constraint(pattern)
    for value, expected in ("a-b", True), ("]-b", False), ("a-bbb", False):
        assert bool(re.search(pattern, value)) == constraint.holds(dump_json(value)) == expected


@pytest.mark.parametrize(
    ("keywords", "text"),
    [
        ({"minLength": 5, "maxLength": 5}, r'"\"a\\\n\/"'),
        ({"minLength": 5, "maxLength": 5, "pattern": "a"}, r'"\"a\\\n\/"'),
        ({"format": "uri"}, r'"https:\/\/a.example\/b"'),
    ],
)
def test_an_escape_counts_as_one_character(keywords, text):
    machine = compile_format(Json({"type": "string", **keywords}))
    assert is_match(machine, text)
    assert not is_match(machine, text[:-1] + r'\""')

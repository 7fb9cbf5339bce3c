"""Seeded generators of JSON values and schemas, most of which are malformed."""

import copy
import sys

PATTERN_FRAGMENTS = [
    *"ab()[]{}|*+?^$.-\\,0 \n#é\ud800",
    *r"(?: (?= (?! (?<= (?<! (?P<x> (?P=x) (?(1) (?> (?# (?i) (?x) (?a) (?u) (?L) (?-i: [^".split(),  # noqa: SIM905
    *r"\1 \b \B \d \W \Z \z \p{L} \cJ \x4 \u12 \u{ \u{110000} \U99999999 \ud83d\ude28".split(),  # noqa: SIM905
    *r"\N{ \N{DASH} \N{a\u\u} [[:alpha:]] {2} {3,1} {99999999999} \777".split(),  # noqa: SIM905
]
NUMBERS = [0, 1, 2, -1, 2.0, 0.5, 5e-324, 2**32, 2**64, 10**300, 1e308, -sys.float_info.max]
STRINGS = [
    "",
    " ",
    "a",
    "___",
    "\ud800",
    "\ufffd",
    "string",
    "array",
    "object",
    "integer",
    "number",
]
STRINGS += ["email", "date", "#", "#/items", "#/enum/0", "#/enum/x", "#a", "other.json", "//[", "%"]
KEYWORDS = """type enum const $ref $id $defs $schema properties required additionalProperties items
    prefixItems minItems maxItems minLength maxLength pattern format minimum exclusiveMinimum
    maximum exclusiveMaximum anyOf oneOf allOf uniqueItems a""".split()  # noqa: SIM905


def generate_pattern_text(rng):
    return "".join(rng.choices(PATTERN_FRAGMENTS, k=rng.randint(1, 5)))


def generate_value(rng, depth=2):
    match rng.randrange(7 if depth else 5):
        case 0:
            return rng.choice([None, True, False, float("nan"), float("inf")])
        case 1 | 2:
            return rng.choice(NUMBERS)
        case 3:
            return rng.choice(STRINGS)
        case 4:
            return generate_pattern_text(rng)
        case 5:
            return [generate_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return {key: generate_value(rng, depth - 1) for key in rng.sample(KEYWORDS, rng.randrange(3))}


def generate_schema(rng, depth=2):
    """Return a schema whose keywords have values of the right type."""
    if not depth or rng.random() < 0.1:
        return rng.choice([True, False, {"type": "integer"}, {"type": "string"}, {"const": 1}])

    def generate_subschemas():
        return [generate_schema(rng, depth - 1) for _ in range(rng.randint(1, 2))]

    counts = [0, 1, 2, 3.0, 300, 2**64]
    generators = {
        "type": lambda: rng.choice(["string", "integer", "number", "array", "object"]),
        "enum": lambda: [generate_value(rng, 1), 1, "a"],
        "properties": lambda: dict(zip("ab", generate_subschemas(), strict=False)),
        "required": lambda: rng.sample("abc", 2),
        "pattern": lambda: generate_pattern_text(rng),
        "format": lambda: rng.choice(["email", "date", "path"]),
        "$ref": lambda: rng.choice(STRINGS),
    }
    for keyword in "items", "additionalProperties":
        generators[keyword] = lambda: generate_schema(rng, depth - 1)
    for keyword in "prefixItems", "anyOf", "oneOf", "allOf":
        generators[keyword] = generate_subschemas
    for keyword in "minItems", "maxItems", "minLength", "maxLength":
        generators[keyword] = lambda: rng.choice(counts)
    for keyword in "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum":
        generators[keyword] = lambda: rng.choice(NUMBERS)
    return {key: generators[key]() for key in rng.sample(list(generators), rng.randint(1, 3))}


def mutate_value(rng, value):
    """Return a copy of `value` in which one nested value is replaced, removed or added."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return generate_value(rng)
    mutated = copy.copy(value)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del mutated[key]
    elif rng.random() < 0.1 and isinstance(value, dict):
        mutated[rng.choice(KEYWORDS + STRINGS)] = generate_value(rng)
    else:
        mutated[key] = mutate_value(rng, value[key])
    return mutated

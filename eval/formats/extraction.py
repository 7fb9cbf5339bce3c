"""Counts the fields that each method extracts correctly, with default arguments."""

import argparse
import json
from contextlib import suppress
from typing import Any, NamedTuple

from tqdm.auto import tqdm

import gelato
from eval.formats.cases import MODEL, Case
from eval.formats.peers import Engine, load_engines
from eval.formats.runner import generate_greedily
from eval.tables import format_table

MASK_BUDGET = 256
_TYPES = {str: "string", int: "integer", float: "number"}


class Record(NamedTuple):
    """A text, and the values of the fields that it states."""

    text: str
    expected: dict[str, Any]

    def to_case(self) -> Case:
        properties = {name: {"type": _TYPES[type(value)]} for name, value in self.expected.items()}
        schema = {"properties": properties, "required": [*properties]}
        *names, last = self.expected
        request = f"Extract {', '.join(names)} and {last} as JSON: {self.text}"
        return Case(self.text, request, {"type": "object", **schema, "additionalProperties": False})

    def count_correct(self, output: str) -> int:
        """Strings are compared without case and outer whitespace. Invalid JSON scores 0."""
        with suppress(ValueError):
            actual = json.loads(output)
            return sum(
                _normalize_value(actual.get(k)) == _normalize_value(v)
                for k, v in self.expected.items()
            )
        return 0


def _normalize_value(value: Any) -> Any:
    return value.strip().casefold() if isinstance(value, str) else value


def _create_records(template: str, names: str, *rows: tuple[Any, ...]) -> list[Record]:
    return [
        Record(template.format(*row), dict(zip(names.split(), row, strict=True))) for row in rows
    ]


RECORDS = [
    *_create_records(
        "The {} from {} costs {} dollars and comes in {}.",
        "product brand price color",
        ("desk lamp", "Lumo", 24.5, "green"),
        ("travel kettle", "Boilwell", 31.99, "white"),
        ("rain jacket", "Northpeak", 120.0, "dark blue"),
        ("wireless mouse", "Clickr", 18.75, "black"),
        ("camping stove", "Emberline", 64.2, "orange"),
    ),
    *_create_records(
        "Flight {} leaves {} for {} from gate {}.",
        "flight origin destination gate",
        ("LH452", "Munich", "Los Angeles", "H28"),
        ("QF9", "Perth", "London", "B4"),
        ("AF1680", "Paris", "Dublin", "K33"),
        ("NZ7", "San Francisco", "Auckland", "G10"),
        ("SK903", "Stockholm", "Newark", "F62"),
    ),
    *_create_records(
        "{} was written by {} and published in {}.",
        "title author year",
        ("Middlemarch", "George Eliot", 1871),
        ("The Time Machine", "H. G. Wells", 1895),
        ("Things Fall Apart", "Chinua Achebe", 1958),
        ("Frankenstein", "Mary Shelley", 1818),
        ("The Master and Margarita", "Mikhail Bulgakov", 1967),
    ),
    *_create_records(
        "{}, {} employees, based in {}, {}",
        "company employees city email",
        ("Harbor Analytics", 85, "Boston", "info@harbor.example"),
        ("Verde Foods", 240, "Lisbon", "sales@verde.example"),
        ("Kite Robotics", 12, "Osaka", "hello@kite.example"),
        ("Blue Fern Press", 7, "Wellington", "editor@bluefern.example"),
        ("Orbit Freight", 1300, "Rotterdam", "contact@orbit.example"),
    ),
    *_create_records(
        "Server {} answered {} with status {} in {} ms.",
        "server path status milliseconds",
        ("web-03", "/api/orders", 500, 912),
        ("cache-eu", "/health", 200, 4),
        ("auth-1", "/login", 401, 37),
        ("img-12", "/static/logo.png", 404, 15),
        ("db-proxy", "/v2/query", 503, 3000),
    ),
    *_create_records(
        "The {} takes place on {} in {}, with {} guests.",
        "event day room guests",
        ("budget review", "Monday", "Room 4B", 9),
        ("spring concert", "Saturday", "Main Hall", 350),
        ("safety training", "Thursday", "Lab 2", 22),
        ("farewell lunch", "Friday", "Cafeteria", 40),
        ("design workshop", "Tuesday", "Studio North", 16),
    ),
]


def count_correct_fields(
    lm: gelato.SteeredModel, peers: dict[str, Engine], records: list[Record]
) -> dict[str, int]:
    """Return the number of fields of `records` that each method extracts correctly."""
    counts = dict.fromkeys(["`lm.generate`", *peers], 0)
    for record in tqdm(records, disable=None):
        case = record.to_case()
        constraint = gelato.Json(case.spec)
        chat = [{"role": "user", "content": case.request}]
        counts["`lm.generate`"] += record.count_correct(lm.generate(constraint, chat)[0].text)
        prompt = lm.full_prompt(constraint, chat)
        inputs = lm.tokenizer(prompt, add_special_tokens=False, return_tensors="pt")
        for name, engine in peers.items():
            tokens = generate_greedily(
                lm, inputs, max_new_tokens=MASK_BUDGET, logits_processor=[engine(case)]
            )
            text = lm.tokenizer.decode(tokens, skip_special_tokens=True)
            counts[name] += record.count_correct(text)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m eval.formats.extraction", description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a model with a chat template")
    parser.add_argument("--every", type=int, default=1, help="run every n-th record")
    arguments = parser.parse_args()
    lm = gelato.load(arguments.model)
    records = RECORDS[:: arguments.every]
    counts = count_correct_fields(lm, load_engines(lm), records)
    field_count = sum(len(record.expected) for record in records)
    print(format_table(["", f"Correct fields, of {field_count}"], counts.items()))


if __name__ == "__main__":
    main()

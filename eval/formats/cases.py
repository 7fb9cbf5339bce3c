"""The requests, each with its schema or pattern. Every engine supports all of them."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from jsonschema import Draft202012Validator

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Case(NamedTuple):
    name: str
    request: str
    spec: dict[str, Any] | str  # a schema or a pattern

    @property
    def message(self) -> str:
        if isinstance(self.spec, str):
            return self.request
        keys = ", ".join(self.spec.get("properties", ()))
        return f"{self.request} Reply in JSON" + (f", with the keys {keys}." if keys else ".")

    def accepts(self, text: str) -> bool:
        """Validate `text` without any engine's code."""
        if isinstance(self.spec, str):
            return re.fullmatch(self.spec, text) is not None
        with suppress(ValueError):
            return bool(Draft202012Validator(self.spec).is_valid(json.loads(text)))
        return False


def _make_object(optional: str = "", **properties: Any) -> dict[str, Any]:
    required = [name for name in properties if name not in optional.split()]
    restrictions = {"required": required, "additionalProperties": False}
    return {"type": "object", "properties": properties, **restrictions}


def _make_array(item: dict[str, Any], **limits: int) -> dict[str, Any]:
    return {"type": "array", "items": item, **limits}


def _make_enum(names: str) -> dict[str, Any]:
    return {"enum": names.split()}


def _make_range(minimum: int, maximum: int) -> dict[str, Any]:
    return {"type": "integer", "minimum": minimum, "maximum": maximum}


STRING = {"type": "string"}
INTEGER = {"type": "integer"}
NUMBER = {"type": "number"}
BOOLEAN = {"type": "boolean"}
DATE = {"type": "string", "format": "date"}

CASES = [
    Case(
        "contact",
        "Extract: Lena Fox, lena@fox.org, works at Oak Ltd.",
        _make_object(name=STRING, email=STRING, company=STRING),
    ),
    Case(
        "sentiment",
        "Classify: 'The soup was cold and the waiter rude.'",
        _make_object(label=_make_enum("positive negative neutral"), reason=STRING),
    ),
    Case(
        "weather",
        "Report today's weather in Oslo.",
        _make_object(city=STRING, celsius=NUMBER, raining=BOOLEAN),
    ),
    Case(
        "book",
        "Describe the novel Moby-Dick.",
        _make_object(title=STRING, author=STRING, year=INTEGER, genres=_make_array(STRING)),
    ),
    Case(
        "recipe",
        "Give a recipe for pancakes.",
        _make_object(name=STRING, ingredients=_make_array(STRING, minItems=2), minutes=INTEGER),
    ),
    Case(
        "address",
        "Extract: 12 Hill Road, Leeds, LS1 4AP, England.",
        _make_object(street=STRING, city=STRING, postcode=STRING, country=STRING),
    ),
    Case(
        "call",
        "Call the tool that sets a timer for ten minutes.",
        _make_object(
            tool=_make_enum("set_timer send_email search"), arguments=_make_object(minutes=INTEGER)
        ),
    ),
    Case(
        "rating",
        "Rate the film Casablanca from 1 to 5.",
        _make_object(stars=_make_range(1, 5), comment=STRING),
    ),
    Case(
        "event",
        "Extract: the spring fair is on 3 May 2025 in Ghent.",
        _make_object(title=STRING, date=DATE, place=STRING),
    ),
    Case(
        "basket",
        "I bought two apples and three pears.",
        _make_object(items=_make_array(_make_object(name=STRING, quantity=INTEGER), minItems=1)),
    ),
    Case("point", "Where is Mount Fuji?", _make_object(latitude=NUMBER, longitude=NUMBER)),
    Case("planets", "Name three planets.", _make_array(STRING, minItems=3, maxItems=3)),
    Case("primes", "List some prime numbers.", _make_array(INTEGER, minItems=2)),
    Case(
        "ticket",
        "File a bug: the app crashes when I log in.",
        _make_object(
            "steps",
            summary=STRING,
            priority=_make_enum("low medium high"),
            steps=_make_array(STRING),
        ),
    ),
    Case(
        "profile",
        "Invent a player for an online game.",
        _make_object(
            "guild", handle=STRING, level=_make_range(1, 99), online=BOOLEAN, guild=STRING
        ),
    ),
    Case(
        "translation",
        "Translate 'good morning' into French.",
        _make_object(source=STRING, target=STRING, language=_make_enum("French German Spanish")),
    ),
    Case("answer", "Why is the sky blue?", _make_object(answer=STRING, confident=BOOLEAN)),
    Case(
        "headline",
        "Write news about a new telescope.",
        _make_object(headline={**STRING, "maxLength": 50}, body={**STRING, "maxLength": 160}),
    ),
    Case(
        "part",
        "Invent a spare part for a bicycle.",
        _make_object(code={**STRING, "pattern": "^[A-Z]{3}-[0-9]{4}$"}, name=STRING, price=NUMBER),
    ),
    Case(
        "country",
        "Describe Portugal.",
        _make_object(
            name=STRING,
            capital=_make_object(name=STRING, population=INTEGER),
            king={"anyOf": [STRING, {"type": "null"}]},
        ),
    ),
    Case(
        "quiz",
        "Write a quiz question about rivers.",
        _make_object(
            question=STRING,
            options=_make_array(STRING, minItems=2, maxItems=4),
            correct=_make_range(0, 3),
        ),
    ),
    Case(
        "server",
        "Write the settings of a web server.",
        _make_object(
            host=STRING,
            port=INTEGER,
            tls=BOOLEAN,
            workers=INTEGER,
            log=_make_enum("debug info error"),
        ),
    ),
    Case("phone", "Make up an American phone number.", r"\([0-9]{3}\) [0-9]{3}-[0-9]{4}"),
    Case(
        "iso date",
        "On what date did the Berlin Wall fall?",
        r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])",
    ),
    Case("email", "Make up an email address for a bakery.", r"[a-z0-9.]+@[a-z0-9]+\.(com|org|net)"),
    Case(
        "ip",
        "Give the IP address of a home router.",
        r"((25[0-5]|2[0-4][0-9]|1?[0-9]?[0-9])\.){3}(25[0-5]|2[0-4][0-9]|1?[0-9]?[0-9])",
    ),
    Case("colour", "Give the hex code of the colour orange.", r"#[0-9A-Fa-f]{6}"),
    Case(
        "link",
        "Give a link to a page about otters.",
        r"https://[a-z]+(\.[a-z]+)+(/[A-Za-z0-9_-]+)*",
    ),
    Case("verdict", "Can penguins fly? Say yes or no, and why.", r"(Yes|No), because [a-z ,]+\."),
    Case("bullets", "List three uses of salt.", r"(- [A-Z][a-z ]+\n){3}"),
    Case(
        "query",
        "Write SQL for the names of users over 30.",
        r"SELECT [a-z_, ]+ FROM [a-z_]+ WHERE [a-z_]+ [<>=] [0-9]+;",
    ),
    Case("reasoning", "What is 17 + 25? Think, then answer.", r"Thought: [^\n]+\nAnswer: [0-9]+"),
]

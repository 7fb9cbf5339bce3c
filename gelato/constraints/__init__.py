"""The semantics of each constraint on a string. Nothing here needs a tokenizer or torch."""

from gelato.constraints.base import All, AnyOf, Constraint, Not
from gelato.constraints.counts import Count, Sentences, Words
from gelato.constraints.formats import Format, Infill, Json, Regex, Template
from gelato.constraints.lexical import Contains, EndsWith, InOrder
from gelato.constraints.serialization import parse_constraint

__all__ = [
    "All",
    "AnyOf",
    "Constraint",
    "Contains",
    "Count",
    "EndsWith",
    "Format",
    "InOrder",
    "Infill",
    "Json",
    "Not",
    "Regex",
    "Sentences",
    "Template",
    "Words",
    "parse_constraint",
]

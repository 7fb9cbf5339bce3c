"""Queries on the structure of a constraint."""

from collections.abc import Iterator

from gelato.constraints.base import All, AnyOf, Constraint, Not
from gelato.constraints.formats import Infill
from gelato.constraints.lexical import Contains, EndsWith, InOrder


def list_conjuncts(constraint: Constraint) -> list[Constraint]:
    """Return the distinct parts that `constraint` joins with `&`, or else itself."""
    return list(dict.fromkeys(constraint.parts)) if isinstance(constraint, All) else [constraint]


def iterate_leaves(constraint: Constraint) -> Iterator[Constraint]:
    """Yield the leaves of `constraint`, negated or not; for an `Infill`, it and its gap's."""
    match constraint:
        case All(parts) | AnyOf(parts) | InOrder(items=parts):
            for part in parts:
                yield from iterate_leaves(part)
        case Not(part):
            yield from iterate_leaves(part)
        case Infill(gap=gap):
            yield constraint
            yield from iterate_leaves(gap)
        case _:
            yield constraint


def iterate_literals(constraint: Constraint) -> Iterator[str]:
    """Yield every keyword form and suffix that `constraint` names."""
    for leaf in iterate_leaves(constraint):
        if isinstance(leaf, Contains):
            yield from leaf.forms
        elif isinstance(leaf, EndsWith):
            yield from leaf.suffixes
        elif isinstance(leaf, Infill):
            yield leaf.suffix


def list_keywords(constraint: Constraint) -> list[str]:
    """Return the words that a text is required to have; of alternatives, the first."""
    match constraint:
        case Contains(words=words):
            return [words[0]]
        case All(parts) | InOrder(items=parts):
            return list(dict.fromkeys(word for part in parts for word in list_keywords(part)))
        case AnyOf(parts):
            return list_keywords(parts[0])
    return []


def has_part(constraint: Constraint, *classes: type) -> bool:
    """Return whether it is, or combines, an instance of `classes`, outside any gap or negation."""
    parts = constraint.parts if isinstance(constraint, All | AnyOf) else ()
    return isinstance(constraint, classes) or any(has_part(part, *classes) for part in parts)


def is_keyword(constraint: Constraint) -> bool:
    """Return whether `constraint` requires a word at any position."""
    return isinstance(constraint, Contains) and constraint.at_word is None


def is_ban(constraint: Constraint) -> bool:
    """Return whether `constraint` forbids a word at every position."""
    return isinstance(constraint, Not) and is_keyword(constraint.part)

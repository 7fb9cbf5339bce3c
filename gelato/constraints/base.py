"""The base class of all constraints, and their Boolean combinations."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from gelato.tokenization.characters import decode_json_escapes


class Constraint(ABC):
    """A statement about a continuation's text. Combine constraints with `&`, `|` and `~`."""

    # Whether, in a conjunction with `Json`, it applies to the text with escape sequences decoded.
    decodes_escapes: ClassVar[bool] = False

    @abstractmethod
    def holds(self, text: str, prompt: str = "") -> bool:
        """Return whether `text`, as the continuation of `prompt`, meets the constraint.

        Args:
            text: the decoded continuation.
            prompt: the text before; only its last character matters, for word boundaries.
        """

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the constraint as plain JSON data, which `gelato.parse_constraint` reads."""

    @property
    def source(self) -> "Constraint":
        """The constraint itself; for a `CompiledConstraint`, the one it was compiled from."""
        return self

    @property
    def has_json(self) -> bool:
        """Whether it is, or combines, a `Json` constraint."""
        return False

    def __and__(self, other: "Constraint") -> "Constraint":
        return All.of(self, other) if isinstance(other, Constraint) else NotImplemented

    def __or__(self, other: "Constraint") -> "Constraint":
        return AnyOf.of(self, other) if isinstance(other, Constraint) else NotImplemented

    def __invert__(self) -> "Constraint":
        return Not(self)

    def __bool__(self) -> bool:
        # `a and b` would silently drop a.
        raise TypeError("combine constraints with &, | and ~, not with `and`, `or` and `not`")


@dataclass(frozen=True, repr=False)
class _Combination(Constraint):
    parts: tuple[Constraint, ...]

    @classmethod
    def of(cls, *parts: Constraint) -> Constraint:
        """Combine `parts`, flattened so that a long chain of operators does not nest."""
        operands: list[Constraint] = []
        for source in (part.source for part in parts):
            operands += source.parts if isinstance(source, cls) else [source]
        return operands[0] if len(operands) == 1 else cls(tuple(operands))

    @property
    def has_json(self) -> bool:
        return any(part.has_json for part in self.parts)


class All(_Combination):
    """`a & b`"""

    def __repr__(self) -> str:
        return " & ".join(map(repr, self.parts))

    def __invert__(self) -> Constraint:
        return AnyOf.of(*(~part for part in self.parts))

    def to_dict(self) -> dict[str, Any]:
        return {"type": "all", "parts": [part.to_dict() for part in self.parts]}

    def holds(self, text: str, prompt: str = "") -> bool:
        if self.has_json:
            return _holds_in_json(self, text, decode_json_escapes(text), prompt)
        return all(part.holds(text, prompt) for part in self.parts)


class AnyOf(_Combination):
    """`a | b`"""

    def __repr__(self) -> str:
        return f"({' | '.join(map(repr, self.parts))})"

    def __invert__(self) -> Constraint:
        return All.of(*(~part for part in self.parts))

    def to_dict(self) -> dict[str, Any]:
        return {"type": "any", "parts": [part.to_dict() for part in self.parts]}

    def holds(self, text: str, prompt: str = "") -> bool:
        return any(part.holds(text, prompt) for part in self.parts)


@dataclass(frozen=True, repr=False)
class Not(Constraint):
    """`~a`. Combinations push it down, so `part` is never one of them."""

    part: Constraint

    def __repr__(self) -> str:
        return f"~{self.part!r}"

    def __invert__(self) -> Constraint:
        return self.part

    def to_dict(self) -> dict[str, Any]:
        return {"type": "not", "part": self.part.to_dict()}

    def holds(self, text: str, prompt: str = "") -> bool:
        return not self.part.holds(text, prompt)


def _holds_in_json(constraint: Constraint, text: str, decoded: str, prompt: str) -> bool:
    """Evaluate keywords and counts on `decoded`: `text` with its JSON escapes decoded."""
    match constraint:
        case All(parts):
            return all(_holds_in_json(part, text, decoded, prompt) for part in parts)
        case AnyOf(parts):
            return any(_holds_in_json(part, text, decoded, prompt) for part in parts)
        case Not(part):
            return not _holds_in_json(part, text, decoded, prompt)
    return constraint.holds(decoded if constraint.decodes_escapes else text, prompt)

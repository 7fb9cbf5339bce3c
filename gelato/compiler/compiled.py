"""The immutable result of compiling a constraint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gelato.compiler.planner import Mode
from gelato.compiler.token_automaton import TokenAutomaton
from gelato.constraints import Constraint
from gelato.tokenization.vocabulary import Vocabulary


class VariantKey(NamedTuple):
    """What an automaton depends on, besides the constraint.

    Attributes:
        prompt_kind: the kind of the prompt's last character if it can continue a word, else "".
        exact_length: the budget, if the model has no end token.
    """

    mode: Mode
    prompt_kind: str = ""
    exact_length: int | None = None


class Variant(NamedTuple):
    """One automaton of a constraint.

    Attributes:
        min_tokens: the smallest budget for which a text is known; UNREACHABLE_DISTANCE if none is.
        lower_bound: no text is shorter. It is below `min_tokens` only if the automaton is lazy.
    """

    automaton: TokenAutomaton
    min_tokens: int
    lower_bound: int


@dataclass(frozen=True, eq=False, repr=False)
class CompiledConstraint(Constraint):
    """A constraint with its automata for one vocabulary. `lm.compile_constraint` makes one.

    It is accepted wherever a constraint is, serves every budget, and may be shared between
    threads. Combining it with `&`, `|` or `~` gives an ordinary constraint.

    Attributes:
        min_tokens: the tokens of the shortest text that generation can write.
    """

    constraint: Constraint
    min_tokens: int
    vocabulary: Vocabulary
    variants: Mapping[VariantKey, Variant] = field(repr=False)

    def __repr__(self) -> str:
        return f"CompiledConstraint({self.constraint!r})"

    def __invert__(self) -> Constraint:
        return ~self.constraint

    @property
    def source(self) -> Constraint:
        return self.constraint

    def holds(self, text: str, prompt: str = "") -> bool:
        return self.constraint.holds(text, prompt)

    def to_dict(self) -> dict[str, Any]:
        return self.constraint.to_dict()

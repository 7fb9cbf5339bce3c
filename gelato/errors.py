"""One exception class for each kind of failure that a caller can cause. All are `ValueError`s."""

from pc_core.errors import InvalidArgument, ModelLoadError, UserError

__all__ = [
    "ContextOverflow",
    "InvalidArgument",
    "InvalidConstraint",
    "InvalidInputFile",
    "ModelLoadError",
    "NoFeasibleToken",
    "TooLarge",
    "Unsatisfiable",
    "UnsupportedConstraint",
    "UnsupportedModel",
    "UserError",
]


class InvalidConstraint(UserError):
    """The arguments of a constraint, such as its keywords, pattern or schema, are malformed."""


class UnsupportedConstraint(UserError):
    """The constraint is well formed, but has a feature that cannot be enforced."""


class Unsatisfiable(UserError):
    """No text within the token budget meets the constraint.

    Attributes:
        min_tokens: the budget that is needed, if only the budget is too small.
    """

    def __init__(self, message: str, min_tokens: int | None = None) -> None:
        super().__init__(message)
        self.min_tokens = min_tokens


class TooLarge(UserError):
    """The request exceeds one of the limits in `gelato.limits`."""


class ContextOverflow(UserError):
    """The prompt and the new tokens do not fit the model's context."""


class NoFeasibleToken(UserError):
    """The model, or another logits processor, rules out every token that the constraint allows."""


class UnsupportedModel(UserError):
    """The model's architecture, tokenizer or guide cannot be used for the request."""


class InvalidInputFile(UserError):
    """A file of keywords, prompts or a schema is malformed."""

"""How the guide and the language model are combined."""

from dataclasses import dataclass

from gelato.errors import InvalidArgument


@dataclass(frozen=True)
class SteeringConfig:
    """The rule by which one text is steered. The defaults are the plain Bayes rule.

    Attributes:
        weight: None for the Bayes rule, or the guide's exponent in the geometric mean.
        urgency: the look-ahead's exponent grows by this much from the first token to the last.
        prompted: the model was told the format, which the guide cannot know. The guide then takes
            the format as kept, and weighs only the probability of finishing within the budget.

    Raises:
        InvalidArgument: if `weight` or `urgency` is out of range.
    """

    weight: float | None = None
    urgency: float = 0.0
    prompted: bool = False

    def __post_init__(self) -> None:
        if self.weight is not None and not 0 <= self.weight <= 1:
            raise InvalidArgument(f"weight must be from 0 to 1, not {self.weight}")
        if not 0 <= self.urgency <= 10:
            raise InvalidArgument(f"urgency must be from 0 to 10, not {self.urgency}")

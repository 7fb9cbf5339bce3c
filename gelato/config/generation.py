"""The arguments of one call, as given, and with every default filled in."""

import math
from dataclasses import dataclass

from gelato.config.steering import SteeringConfig
from gelato.errors import InvalidArgument, TooLarge
from gelato.limits import MAX_NEW_TOKENS, MAX_ROWS
from pc_core.checks import validate_integer


@dataclass(frozen=True)
class GenerationConfig:
    """The arguments of `SteeredModel.generate`, which documents them. None asks for the default.

    Attributes:
        literal: leave the model's distribution as it is but for the constraint, for `posterior`.

    Raises:
        InvalidArgument, TooLarge: if a value is out of range.
    """

    max_new_tokens: int | None = None
    n: int = 1
    do_sample: bool = False
    num_beams: int | None = None
    weight: float | None = None
    temperature: float = 1.0
    top_k: int = 50
    no_repeat_ngram_size: int | None = None
    length_reward: float | None = None
    urgency: float | None = None
    prompted: bool | None = None
    rerank: bool | None = None
    literal: bool = False

    def __post_init__(self) -> None:
        minimums = {
            "max_new_tokens": 1,
            "num_beams": 1,
            "no_repeat_ngram_size": 0,
            "n": 1,
            "top_k": 0,
        }
        for name, minimum in minimums.items():
            if (value := getattr(self, name)) is not None or name in ("n", "top_k"):
                object.__setattr__(self, name, validate_integer(name, value, minimum))
        if (self.max_new_tokens or 0) > MAX_NEW_TOKENS:
            raise TooLarge(f"max_new_tokens is past the limit of {MAX_NEW_TOKENS:,}")
        beam_count = self.num_beams or (1 if self.do_sample else self.n)
        if beam_count > MAX_ROWS:
            raise TooLarge(f"{beam_count} beams are past the limit of {MAX_ROWS}; sample instead")
        if self.n > beam_count and not self.do_sample:
            raise InvalidArgument(f"{self.n} results need at least {self.n} beams, or sampling")
        if not 0 < self.temperature < math.inf:
            raise InvalidArgument(f"temperature must be above 0, not {self.temperature}")


@dataclass(frozen=True)
class DecodingConfig:
    """How tokens are chosen from the steered scores. Requests that share one share a batch.

    Attributes:
        beam_count: 1 decodes each text on its own, greedily or by sampling.
        repeats_only_words: the format repeats its own punctuation, so only runs of words count
            towards `no_repeat_ngram_size`.
        scores_stopping: whether a finished beam is scored by the probability of stopping there.
    """

    n: int
    do_sample: bool
    beam_count: int
    temperature: float
    top_k: int
    no_repeat_ngram_size: int
    repeats_only_words: bool
    length_reward: float
    scores_stopping: bool
    rerank: bool


@dataclass(frozen=True)
class ResolvedConfig:
    """A `GenerationConfig` with every default filled in, for one constraint and one prompt.

    Attributes:
        rewarded_tokens: the tokens of a text that earn `length_reward`.
        reports_overruling: steering depends on the budget alone, so a text that it changes has
            the `finish_reason` "length".
    """

    budget: int
    steering: SteeringConfig
    decoding: DecodingConfig
    rewarded_tokens: int
    reports_overruling: bool

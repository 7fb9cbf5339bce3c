"""What generation returns."""

from dataclasses import dataclass
from typing import Literal

import torch

from pc_core.checks import validate_integer
from pc_core.random import draw, make_generator


@dataclass(frozen=True)
class Step:
    """One token of a text, and what steering did to it.

    Attributes:
        text: the characters that it completes; empty for the end token.
        log_prob: under the unsteered language model.
        shift: the nats that steering added to `log_prob`.
        success: the guide's probability that the constraint will be met, given this token.
    """

    text: str
    token_id: int
    log_prob: float
    shift: float
    success: float


@dataclass(frozen=True)
class Result:
    """One continuation, without its prompt or its end token.

    Attributes:
        log_prob: of `token_ids` after the prompt, under the unsteered language model.
        score: what beam search ranks it by, before any reranking; otherwise None.
        steps: an explanation of each token, if one was requested.
        finish_reason: "eos" if the model ended the text. "length" if `max_new_tokens` ended it, or
            made a format close early. The constraint holds in either case.
    """

    text: str
    token_ids: list[int]
    log_prob: float
    score: float | None = None
    steps: list[Step] | None = None
    finish_reason: Literal["eos", "length"] = "eos"


@dataclass(frozen=True)
class Posterior:
    """Weighted samples of the language model's texts, given that they meet the constraint.

    Attributes:
        results: distinct token sequences, in order of decreasing weight.
        weights: one for each result; they sum to 1.
        log_evidence: the logarithm of an unbiased estimate of p(constraint | prompt).
    """

    results: list[Result]
    weights: list[float]
    log_evidence: float

    def sample(self, n: int = 1, seed: int | None = None) -> list[Result]:
        """Draw `n` of the results by their weights, with replacement; `seed` fixes the draws."""
        count = validate_integer("n", n, minimum=1)
        generator = make_generator(seed, torch.device("cpu"))
        indices = draw(torch.tensor([self.weights], dtype=torch.float64), generator, count)
        return [self.results[index] for index in indices[0].tolist()]

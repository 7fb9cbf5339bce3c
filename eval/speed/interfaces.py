"""One request, run without steering, through the logits processor, and through `lm.generate`.

The steered functions clear the compiler's cache first, so that their time includes compiling.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from eval.speed.workload import BEAM_COUNT, TOKEN_COUNT
from eval.timing import time_call
from gelato import Constraint, SteeredModel

PROMPT = "The"


class Request(NamedTuple):
    """The arguments of a call.

    Attributes:
        constraint: one, or a list with one for each of a list of prompts.
        beam_count: 1 samples.
    """

    constraint: Constraint | list[Constraint]
    budget: int = TOKEN_COUNT
    beam_count: int = BEAM_COUNT
    prompt: str | list[str] = PROMPT

    @property
    def search_name(self) -> str:
        return "one sample" if self.beam_count == 1 else f"{self.beam_count} beams"


def generate_plain(lm: SteeredModel, request: Request, step_count: int | None = None) -> object:
    """Run exactly `step_count` steps without steering; by default, the request's budget."""
    # No token has this id, so no text ends early, and no processor is needed to prevent that.
    unused_token = lm.model.config.vocab_size
    inputs = _tokenize_prompt(lm, request)
    return _call_transformers(lm, request, inputs, step_count, eos_token_id=unused_token)


def generate_with_processor(
    lm: SteeredModel, request: Request, step_count: int | None = None
) -> float:
    """Steer for the request's budget, but stop after at most `step_count` steps.

    Returns:
        The seconds spent making and calling the processor.
    """
    lm.compiler.clear_cache()
    inputs = _tokenize_prompt(lm, request)
    seconds, processor = time_call(lambda: lm.processor(request.constraint, inputs, request.budget))
    durations = [seconds]

    def call_processor(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        duration, steered = time_call(lambda: processor(input_ids, scores))
        durations.append(duration)
        return steered

    _call_transformers(lm, request, inputs, step_count, logits_processor=[call_processor])
    return sum(durations)


def generate_directly(lm: SteeredModel, request: Request) -> object:
    lm.compiler.clear_cache()
    return lm.generate(
        request.constraint,
        request.prompt,
        max_new_tokens=request.budget,
        do_sample=request.beam_count == 1,
        num_beams=request.beam_count,
        seed=0,
    )


STEERED_INTERFACES: dict[str, Callable[..., object]] = {
    "processor": generate_with_processor,
    "`lm.generate`": generate_directly,
}


def _tokenize_prompt(lm: SteeredModel, request: Request) -> Any:
    inputs = lm.tokenizer(request.prompt, return_tensors="pt", padding=True, verbose=False)
    return inputs.to(lm.model.device)


def _call_transformers(
    lm: SteeredModel, request: Request, inputs: Any, step_count: int | None, **options: Any
) -> object:
    torch.manual_seed(0)
    return lm.model.generate(
        **inputs,
        max_new_tokens=step_count or request.budget,
        do_sample=request.beam_count == 1,
        num_beams=request.beam_count,
        **options,
    )

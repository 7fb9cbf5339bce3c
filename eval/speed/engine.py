"""The engine's targets with a real model: batches, long texts, latency and the compiler's cache."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from statistics import median

import torch

from eval.speed.comparison import compare_memory, compare_step_times, load_warm_model
from eval.speed.figures import Figure
from eval.speed.interfaces import PROMPT, Request, generate_plain, generate_with_processor
from eval.speed.workload import (
    BEAM_COUNT,
    KEYWORD_SETS,
    NOUNS,
    TOKEN_COUNT,
    ModelSpec,
    require_keywords,
    sample_keyword_sets,
)
from eval.timing import time_call
from gelato import Constraint, Sentences, SteeredModel, Words

_PROMPT_COUNT = 32
_LONG_TEXT_BUDGET = 384
_LONGEST_TEXT_BUDGET = 900
_MANY_KEYWORDS_BUDGET = 64
_CACHE_LOOKUPS = 100


def measure_engine(
    spec: ModelSpec, device: torch.device, repeats: int, long_text_beams: int
) -> Iterator[Figure]:
    """Yield the figures. All steered times include compiling and tables, except the last.

    Args:
        long_text_beams: for the text of 180 to 240 words; 1 samples.
    """
    lm = load_warm_model(spec, device)
    requests = [Request(require_keywords(words)) for words in KEYWORD_SETS]
    yield from compare_step_times(lm, f"{BEAM_COUNT} beams, 3 to 5 keywords", requests, repeats)

    constraints = list(map(require_keywords, sample_keyword_sets(lm.vocabulary, _PROMPT_COUNT)))
    prompts = [f"{PROMPT} {NOUNS[index % len(NOUNS)]}" for index in range(_PROMPT_COUNT)]
    label = f"{_PROMPT_COUNT} prompts, each with its own 3 keywords"
    yield from compare_step_times(
        lm, label, [Request(constraints, TOKEN_COUNT, 1, prompts)], repeats
    )

    constraint = require_keywords(KEYWORD_SETS[1]) & Words(180, 240) & Sentences(8, 14)
    request = Request(constraint, _LONG_TEXT_BUDGET, long_text_beams)
    label = f"4 keywords, `Words(180, 240)`, `Sentences(8, 14)`, {request.search_name}"
    yield from compare_step_times(lm, label, [request], repeats)
    yield from compare_memory(spec, device, label, request)

    yield from measure_latency(
        lm, "`Words(500, 600)`", Words(500, 600), _LONGEST_TEXT_BUDGET, repeats
    )
    for count, is_sentence in product((9, 10), (False, True)):
        constraint = require_keywords(NOUNS[:count])
        label = f"{count} keywords"
        if is_sentence:
            constraint &= Sentences(1)
            label += ", `Sentences(1)`"
        yield from measure_latency(lm, label, constraint, _MANY_KEYWORDS_BUDGET, repeats)
    yield measure_cache_hit(lm)


def measure_latency(
    lm: SteeredModel, label: str, constraint: Constraint, budget: int, repeats: int
) -> Iterator[Figure]:
    """Yield the time to the first sampled token, through the processor and `lm.stream`."""

    def stream_first_piece() -> str:
        lm.compiler.clear_cache()
        return next(lm.stream(constraint, PROMPT, budget, do_sample=True, seed=0))

    request = Request(constraint, budget, beam_count=1)
    runs: list[Callable[[], object]] = [
        partial(generate_plain, lm, request, step_count=1),
        partial(generate_with_processor, lm, request, step_count=1),
        stream_first_piece,
    ]
    rounds = [[1e3 * time_call(run)[0] for run in runs] for _ in range(repeats)]
    plain, *steered = zip(*rounds, strict=True)
    for interface, times in zip(("processor", "`lm.stream`"), steered, strict=True):
        # The first run also builds what all constraints of a vocabulary share.
        note = f"first run {times[0]:,.0f} ms"
        yield Figure(f"{interface}, first token, {label}", median(times), median(plain), "ms", note)


def measure_cache_hit(lm: SteeredModel) -> Figure:
    """Time `compile_constraint` on distinct objects that equal a constraint compiled before."""
    lm.compiler.clear_cache()
    constraints = [require_keywords(KEYWORD_SETS[1]) for _ in range(1 + _CACHE_LOOKUPS)]
    miss, *hits = (1e3 * time_call(partial(lm.compile_constraint, c))[0] for c in constraints)
    name = "`lm.compile_constraint`, 4 keywords seen before"
    return Figure(name, median(hits), None, "ms", f"{miss:,.1f} ms the first time")

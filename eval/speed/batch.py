"""A sampling step for many rows that each have their own constraint, without a language model."""

from collections.abc import Iterator
from statistics import median

import torch
from torch import Tensor

from eval.speed.figures import Figure
from eval.speed.steering import create_batch, create_logits, sample_step
from eval.speed.workload import (
    TOKEN_COUNT,
    ModelSpec,
    load_bundled_guide,
    replicate_states,
    require_keywords,
    sample_keyword_sets,
)
from eval.timing import read_clock
from gelato.compiler.compiler import Compiler
from gelato.compiler.token_automaton import TokenAutomaton
from pc_core import HMM
from pc_core.random import make_generator

# The first step computes the tables, and the third captures the graphs.
_SETUP_STEPS = 4


def measure_batch(
    spec: ModelSpec, device: torch.device, state_count: int, row_count: int, repeats: int
) -> Iterator[Figure]:
    """Yield the times for `row_count` rows of 3 keywords each, of which no two rows share one."""
    tokenizer, vocabulary = spec.load_vocabulary()
    hmm = replicate_states(load_bundled_guide(device), state_count)
    compiler = Compiler(vocabulary, state_count)
    automata = [
        compiler.select_automaton(require_keywords(words, inflect=False), TOKEN_COUNT)
        for words in sample_keyword_sets(vocabulary, row_count)
    ]
    logits = create_logits(hmm, tokenizer.eos_token_id, row_count)
    _, *runs = (_time_steps(hmm, automata, logits) for _ in range(1 + repeats))
    setup, step = map(median, zip(*runs, strict=True))
    label = f"{row_count} rows with different constraints, {state_count:,} states"
    yield Figure(f"a step, {label}", step, None, "ms", "score, draw and advance")
    yield Figure(f"tables and the first {_SETUP_STEPS} steps, {label}", setup, None, "ms")


def _time_steps(hmm: HMM, automata: list[TokenAutomaton], logits: Tensor) -> tuple[float, float]:
    """Return the milliseconds of the set-up, and of a step after it. No step waits for another."""
    generator = make_generator(0, hmm.device)
    start = read_clock()
    batch = create_batch(hmm, automata)
    for _ in range(_SETUP_STEPS):
        sample_step(batch, logits, generator)
    after_setup = read_clock()
    step_count = TOKEN_COUNT - _SETUP_STEPS
    for _ in range(step_count):
        sample_step(batch, logits, generator)
    return 1e3 * (after_setup - start), 1e3 * (read_clock() - after_setup) / step_count

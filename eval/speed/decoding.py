"""Steered against plain generation: long budgets, large constraints, memory and the command."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from statistics import median

import torch

from eval.speed.comparison import compare_memory, compare_step_times, load_warm_model
from eval.speed.figures import Figure
from eval.speed.interfaces import PROMPT, Request
from eval.speed.workload import (
    BEAM_COUNT,
    KEYWORD_SETS,
    NOUNS,
    TOKEN_COUNT,
    ModelSpec,
    list_words,
    require_keywords,
)
from eval.timing import time_call
from gelato import Contains
from gelato.tokenization.vocabulary import Vocabulary

_PLAIN_PROGRAM = f"""
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[2])
model = AutoModelForCausalLM.from_pretrained(sys.argv[2]).to(sys.argv[1])
inputs = tokenizer("{PROMPT}", return_tensors="pt").to(sys.argv[1])
output = model.generate(**inputs, num_beams={BEAM_COUNT}, max_new_tokens={TOKEN_COUNT})
print(tokenizer.decode(output[0]))
"""


def measure_overhead(spec: ModelSpec, device: torch.device, repeats: int) -> Iterator[Figure]:
    lm = load_warm_model(spec, device)
    for budget, beam_count, run_count in (
        (8 * TOKEN_COUNT, BEAM_COUNT, 1),
        (TOKEN_COUNT, 1, repeats),
    ):
        requests = [Request(require_keywords(words), budget, beam_count) for words in KEYWORD_SETS]
        label = f"{requests[0].search_name}, {budget} tokens"
        yield from compare_step_times(lm, label, requests, run_count)


def measure_large_constraints(
    spec: ModelSpec, device: torch.device, repeats: int
) -> Iterator[Figure]:
    lm = load_warm_model(spec, device)
    for name, search in _create_large_requests(lm.vocabulary).items():
        for request in search, search._replace(beam_count=1):
            yield from compare_step_times(lm, f"{name}, {request.search_name}", [request], repeats)


def measure_memory(spec: ModelSpec, device: torch.device) -> Iterator[Figure]:
    requests = {"5 keywords": Request(require_keywords(KEYWORD_SETS[-1]))}
    requests |= _create_large_requests(spec.load_vocabulary()[1])
    for name, request in requests.items():
        yield from compare_memory(spec, device, name, request)


def measure_command(spec: ModelSpec, device: torch.device, repeats: int) -> Iterator[Figure]:
    options = ["--inflect", "--prompt", PROMPT, "--device", str(device), "--model", spec.model]
    options += ["--guide", spec.guide] if spec.guide else []
    commands = (
        ["-m", "gelato", "generate", *KEYWORD_SETS[1], *options],
        ["-c", _PLAIN_PROGRAM, str(device), spec.model],
    )
    runs = [
        partial(subprocess.run, [sys.executable, *command], check=True, capture_output=True)
        for command in commands
    ]
    rounds = [[time_call(run)[0] for run in runs] for _ in range(repeats)]
    steered, plain = map(median, zip(*rounds, strict=True))
    yield Figure("command line, start to finish", steered, plain, "s")


def _create_large_requests(vocabulary: Vocabulary) -> dict[str, Request]:
    # Tokens are numbered roughly by frequency, so these are among the commonest words.
    banned_words = list_words(vocabulary)[:1000]
    return {
        "20 keywords": Request(require_keywords(NOUNS, inflect=False), 3 * TOKEN_COUNT),
        "1,000 bans": Request(~Contains(*banned_words)),
    }

"""Prints the table of docs/unbiased.md: effective samples for the time spent, as Markdown."""

import argparse
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

import gelato
from eval.speed.workload import MODEL, require_keywords
from eval.tables import format_table
from eval.timing import time_call
from gelato import Constraint, Posterior, SteeredModel
from gelato.distillation.sampling import sample_model
from pc_core.random import make_generator

PROMPT = "Last week"
KEYWORD_SETS = [["team", "game", "won"], ["dog", "ball", "park"], ["snow", "drive", "city"]]
_HEADER = ["Keywords", "Method", "ln p", "Mean ln estimate", "ESS", "Seconds", "ESS a second"]


def estimate_effective_size(log_estimates: NDArray[np.float64]) -> float:
    """Return one over the relative variance of independent estimates of p(constraint).

    For plain importance sampling that is the usual ESS. Final weights would overstate it here,
    since resampling evens them out.
    """
    estimates = np.exp(log_estimates - log_estimates.max())
    return float(estimates.mean() ** 2 / estimates.var(ddof=1))


def compare_methods(
    models: dict[str, SteeredModel],
    constraint: Constraint,
    particle_count: int,
    budget: int,
    run_count: int,
) -> Iterator[list[str]]:
    """Yield a row for each of `models`, and one for rejection. Times include compiling."""

    def sample_posterior(lm: SteeredModel, seed: int) -> Posterior:
        lm.compiler.clear_cache()
        return lm.posterior(constraint, PROMPT, particle_count, budget, seed)

    log_probabilities = {}
    for name, lm in models.items():
        timed_runs = [time_call(partial(sample_posterior, lm, seed)) for seed in range(run_count)]
        log_estimates = np.array([posterior.log_evidence for _, posterior in timed_runs])
        log_probabilities[name] = log_probability = float(
            np.logaddexp.reduce(log_estimates) - np.log(run_count)
        )
        effective_size = estimate_effective_size(log_estimates)
        seconds = float(np.median([time for time, _ in timed_runs]))
        yield [
            name,
            f"{log_probability:.2f}",
            f"{log_estimates.mean():.2f}",
            *_format_rates(effective_size, seconds),
        ]
    # Rejection would accept nothing in this time, so its ESS is computed from p(constraint).
    prompts = [lm.tokenizer.encode(PROMPT)] * particle_count
    generator = make_generator(0, lm.model.device)
    seconds, _ = time_call(
        lambda: sample_model(lm.model, prompts, budget, lm.vocabulary.end_tokens, generator)
    )
    yield [
        "rejection",
        "",
        "",
        *_format_rates(particle_count * np.exp(max(log_probabilities.values())), seconds),
    ]


def _format_rates(effective_size: float, seconds: float) -> list[str]:
    return [f"{effective_size:.2g}", f"{seconds:.2f}", f"{effective_size / seconds:.2g}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m eval.particles", description=__doc__)
    parser.add_argument("--particles", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--runs", type=int, default=40)
    parser.add_argument("--device", help="by default CUDA if there is one")
    parser.add_argument("--dtype", default="bfloat16")
    arguments = parser.parse_args()
    lm = gelato.load(MODEL, device=arguments.device, dtype=arguments.dtype)
    models = {"guide": lm, "one state": SteeredModel(lm.model, lm.tokenizer, "none")}
    sizes = arguments.particles, arguments.tokens, arguments.runs
    rows = (
        [", ".join(words), *row]
        for words in KEYWORD_SETS
        for row in compare_methods(models, require_keywords(words, inflect=False), *sizes)
    )
    print(format_table(_HEADER, rows))


if __name__ == "__main__":
    main()

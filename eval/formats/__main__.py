"""Prints the tables of docs/formats-benchmark.md, as Markdown."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import mean, median

from tqdm.auto import tqdm

import gelato
from eval.formats.cases import CASES, MODEL
from eval.formats.peers import load_engines
from eval.formats.runner import (
    GREEDY,
    LOOSE_BUDGET,
    PLAIN,
    PROCESSOR,
    Run,
    compute_tight_budget,
    run_case,
)
from eval.tables import format_table

_HEADER = ["", "Valid", "Log p", "Log p, ours on the same", "Compile, ms", "ms a token", "Of plain"]


def format_report(runs: list[Run]) -> str:
    """A method's likelihood is over its valid texts, beside the processor's for those cases."""
    by_method: dict[str, dict[str, Run]] = defaultdict(dict)
    for run in runs:
        by_method[run.method][run.case] = run
    plain_step_time = _compute_step_time(list(by_method[PLAIN].values()))
    rows = []
    for method, by_case in by_method.items():
        method_runs = list(by_case.values())
        valid_runs = [run for run in method_runs if run.valid] if method != PLAIN else []
        pairs = valid_runs, [by_method[PROCESSOR][run.case] for run in valid_runs]
        compile_times = [
            1e3 * run.compile_seconds for run in method_runs if run.compile_seconds is not None
        ]
        rows.append(
            [
                method,
                f"{len(valid_runs)} of {len(method_runs)}" if method != PLAIN else "",
                *(f"{mean(run.log_prob for run in part):.1f}" if part else "" for part in pairs),
                f"{median(compile_times):.1f} ({max(compile_times):,.0f})" if compile_times else "",
                f"{1e3 * _compute_step_time(method_runs):.1f}",
                f"{_compute_step_time(method_runs) / plain_step_time:.2f}x",
            ]
        )
    notes = []
    for method in PROCESSOR, GREEDY:
        ratios = {
            c: run.seconds / by_method[PLAIN][c].seconds for c, run in by_method[method].items()
        }
        outliers = {case: round(ratio, 2) for case, ratio in ratios.items() if ratio > 1.25}
        notes.append(
            f"{method}: median {median(ratios.values()):.2f}x plain; over 1.25x: {outliers}"
        )
    return format_table(_HEADER, rows) + "\n" + "\n".join(notes)


def _compute_step_time(runs: list[Run]) -> float:
    return sum(run.seconds for run in runs) / sum(run.steps for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m eval.formats", description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a model with a chat template")
    parser.add_argument("--device", help="by default CUDA if there is one")
    parser.add_argument("--every", type=int, default=1, help="run every n-th case")
    parser.add_argument("--no-beams", action="store_true", help="skip beam search")
    parser.add_argument("--output", type=Path, help="a file for every text, as JSON lines")
    arguments = parser.parse_args()
    lm = gelato.load(arguments.model, device=arguments.device)
    peers = load_engines(lm)
    cases = CASES[:: arguments.every]
    warm_up_budget = compute_tight_budget(lm, cases[0])
    list(run_case(lm, peers, cases[0], warm_up_budget, runs_beams=False))
    all_runs = []
    for name in "Tight", "Loose":
        runs: list[Run] = []
        for case in tqdm(cases, desc=name, disable=None):
            budget = compute_tight_budget(lm, case) if name == "Tight" else LOOSE_BUDGET
            runs += run_case(lm, peers, case, budget, not arguments.no_beams)
        print(f"\n{name} budgets\n\n{format_report(runs)}", flush=True)
        all_runs += runs
    if arguments.output:
        arguments.output.write_text("".join(json.dumps(r._asdict()) + "\n" for r in all_runs))


if __name__ == "__main__":
    main()

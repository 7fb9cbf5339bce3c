"""Formats and prints the results of `gelato generate`."""

import json
import math
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import chain
from typing import TYPE_CHECKING

from tqdm.auto import tqdm

from gelato.cli.tasks import GenerationTask

if TYPE_CHECKING:
    from gelato.results import Result, Step

_SHORTENED_WARNING = "warning: the token budget shortened this text; raise --max-new-tokens"


@dataclass(frozen=True)
class ResultPrinter:
    """Prints results to standard output, above any progress bar.

    Attributes:
        as_json: print one JSON object per result. The other fields then have no effect.
        keep_whitespace: print a text unchanged, rather than on one line with single spaces.
        include_prompt: print the prompt before each text.
        suffix: printed after each text.
    """

    as_json: bool
    keep_whitespace: bool
    include_prompt: bool
    suffix: str

    def print_results(
        self, task: GenerationTask, results: Iterable["Result"], log_evidence: float | None = None
    ) -> None:
        """Print `results`, and any estimate `log_evidence` of log p(constraint)."""
        if log_evidence is not None:
            exponent, fraction = divmod(log_evidence / math.log(10), 1)
            tqdm.write(f"p(constraint) is about {10**fraction:.1f}e{exponent:.0f}", sys.stderr)
        for result in results:
            if self.as_json:
                tqdm.write(_format_json(task, result, log_evidence))
            else:
                tqdm.write(self._format_text(task, result))
                if self.keep_whitespace and result.finish_reason == "length":
                    tqdm.write(_SHORTENED_WARNING, sys.stderr)
        sys.stdout.flush()

    def print_stream(self, task: GenerationTask, chunks: Iterable[str]) -> None:
        """Print each of the `chunks` of one text as soon as it is available."""
        for chunk in chain([self._get_prefix(task)], chunks, ["\n"]):
            print(chunk, end="", flush=True)

    def _get_prefix(self, task: GenerationTask) -> str:
        return task.prompt if self.include_prompt else ""

    def _format_text(self, task: GenerationTask, result: "Result") -> str:
        text = self._get_prefix(task) + result.text + self.suffix
        text = text if self.keep_whitespace else " ".join(text.split())
        return text if result.steps is None else f"{text}\n{_format_steps(result.steps)}"


def _format_json(task: GenerationTask, result: "Result", log_evidence: float | None) -> str:
    fields = {**asdict(result), "prompt": task.prompt, "keywords": task.keywords}
    if result.steps is None:
        del fields["steps"]
    if log_evidence is not None:
        fields["log_evidence"] = log_evidence
    if task.line_number is not None:
        fields["line"] = task.line_number
    return json.dumps(fields)


def _format_steps(steps: list["Step"]) -> str:
    labels = ["(end)" if not step.text and step is steps[-1] else repr(step.text) for step in steps]
    width = max(map(len, ["token", *labels]))
    lines = [f"  {'token':{width}}  p(model)   shift   success"]
    for label, step in zip(labels, steps, strict=True):
        values = f"{math.exp(step.log_prob):8.2g}  {step.shift:+6.2f}  {step.success:8.2g}"
        lines.append(f"  {label:{width}}  {values}")
    return "\n".join(lines)

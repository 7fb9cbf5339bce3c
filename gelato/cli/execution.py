"""Runs tasks of `gelato generate` with the method of `SteeredModel` that the options select."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gelato.cli.output import ResultPrinter
from gelato.cli.tasks import GenerationTask
from gelato.errors import InvalidArgument

if TYPE_CHECKING:
    from gelato.decoding.requests import Prompt
    from gelato.model import SteeredModel


@dataclass(frozen=True)
class DecodingOptions:
    """The options that select and configure decoding.

    Attributes:
        stream, suffix, particles: select `stream`, `infill` or `posterior` instead of `generate`.
        is_chat: the prompt is a user's message, after `system_message` if there is one.

    The other fields are arguments of `SteeredModel.generate`.
    """

    n: int
    max_new_tokens: int | None
    do_sample: bool
    num_beams: int | None
    weight: float | None
    temperature: float
    top_k: int
    prompted: bool | None
    explain: bool
    stream: bool
    suffix: str | None
    particles: int | None
    is_chat: bool
    system_message: str | None

    @property
    def supports_batches(self) -> bool:
        """Whether `run_batch` accepts more than one task."""
        return not self.stream and self.suffix is None and self.particles is None


def run_batch(
    lm: "SteeredModel",
    options: DecodingOptions,
    printer: ResultPrinter,
    tasks: Sequence[GenerationTask],
    seed: int | None,
) -> None:
    """Generate and print the texts of `tasks`: exactly one, unless `options.supports_batches`.

    Raises:
        UserError: if any task is invalid or unsatisfiable. A batch then prints nothing.
    """
    constraints: list[Any] = [task.constraint for task in tasks]
    prompts = [_create_prompt(task, options) for task in tasks]
    stream_kwargs: dict[str, Any] = {
        "max_new_tokens": options.max_new_tokens,
        "do_sample": options.do_sample,
        "seed": seed,
        "weight": options.weight,
        "temperature": options.temperature,
        "top_k": options.top_k,
        "prompted": options.prompted,
    }
    kwargs: dict[str, Any] = {**stream_kwargs, "n": options.n, "num_beams": options.num_beams}
    if options.stream:
        printer.print_stream(tasks[0], lm.stream(constraints[0], prompts[0], **stream_kwargs))
    elif options.suffix is not None:
        results = lm.infill(tasks[0].prompt, options.suffix, constraints[0], **kwargs)
        printer.print_results(tasks[0], results)
    elif options.particles is not None:
        posterior = lm.posterior(
            constraints[0], prompts[0], options.particles, options.max_new_tokens, seed
        )
        printer.print_results(tasks[0], posterior.sample(options.n, seed), posterior.log_evidence)
    else:
        batch = lm.generate(constraints, prompts, explain=options.explain, **kwargs)
        for task, results in zip(tasks, batch, strict=True):
            printer.print_results(task, results)


def _create_prompt(task: GenerationTask, options: DecodingOptions) -> "Prompt":
    if not options.is_chat:
        return task.prompt
    if not task.prompt:
        raise InvalidArgument("--chat needs the user's message, as --prompt")
    messages = [{"role": "user", "content": task.prompt}]
    if options.system_message is not None:
        messages.insert(0, {"role": "system", "content": options.system_message})
    return messages

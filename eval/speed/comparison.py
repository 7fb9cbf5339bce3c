"""Time and memory of steered requests, against plain generation of as many steps."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import mean, median

import torch

from eval.speed.figures import Figure
from eval.speed.interfaces import STEERED_INTERFACES, Request, generate_plain
from eval.speed.workload import KEYWORD_SETS, ModelSpec, require_keywords
from eval.timing import measure_peak_megabytes, time_call
from gelato import SteeredModel

_WARM_UP_TOKENS = 8


def load_warm_model(spec: ModelSpec, device: torch.device) -> SteeredModel:
    """Return the model after one short call through each interface."""
    lm = spec.load_model(device)
    for generate in generate_plain, *STEERED_INTERFACES.values():
        generate(lm, Request(require_keywords(KEYWORD_SETS[0]), _WARM_UP_TOKENS))
    return lm


def count_steps[T](lm: SteeredModel, function: Callable[[], T]) -> tuple[int, T]:
    """Return the number of times that `function` calls the model, and its result."""
    calls: list[None] = []
    with lm.model.register_forward_hook(lambda *_: calls.append(None)):
        result = function()
    return len(calls), result


def compare_step_times(
    lm: SteeredModel, label: str, requests: Sequence[Request], repeats: int
) -> Iterator[Figure]:
    """Yield each interface's time for a step: the mean over `requests` of medians over repeats."""
    by_request = [_measure_step_times(lm, request, repeats) for request in requests]
    for interface in STEERED_INTERFACES:
        triples = [times[interface] for times in by_request]
        steered, plain, inside = map(mean, zip(*triples, strict=True))
        notes = []
        if len(requests) > 1:
            notes.append(f"worst keyword set {max(x / y for x, y, _ in triples):.2f}x")
        if inside:
            # Within one run, so that a drift in the machine's speed cancels.
            notes.append(f"{steered / (steered - inside):.2f}x by the time in the processor")
        yield Figure(f"{interface}, {label}", steered, plain, "ms a step", "; ".join(notes))


def compare_memory(
    spec: ModelSpec, device: torch.device, label: str, request: Request
) -> Iterator[Figure]:
    """Yield each interface's peak memory. A new process for each run prevents reuse of memory."""
    measure = partial(_measure_memory, spec, device)
    plain_peaks: dict[int, float] = {}
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for interface, generate in STEERED_INTERFACES.items():
            step_count, peak = pool.submit(measure, partial(generate, request=request)).result()
            if step_count not in plain_peaks:
                run_plain = partial(generate_plain, request=request, step_count=step_count)
                plain_peaks[step_count] = pool.submit(measure, run_plain).result()[1]
            plain = plain_peaks[step_count]
            name = f"{interface}, memory past the weights, {label}"
            yield Figure(name, peak, plain, "MB", f"{peak - plain:+,.0f} MB, {step_count} steps")


def _measure_step_times(
    lm: SteeredModel, request: Request, repeats: int
) -> dict[str, tuple[float, ...]]:
    """Return each interface's milliseconds for a step, from interleaved runs.

    They are the steered time, the plain time, and the part of the first that is in a processor.
    """
    runs = defaultdict(list)
    for _ in range(repeats):
        plain_seconds: dict[int, float] = {}
        for interface, generate in STEERED_INTERFACES.items():
            run = partial(generate, lm, request)
            step_count, (seconds, result) = count_steps(lm, partial(time_call, run))
            if step_count not in plain_seconds:
                run_plain = partial(generate_plain, lm, request, step_count)
                plain_seconds[step_count] = time_call(run_plain)[0]
            times = seconds, plain_seconds[step_count], result if isinstance(result, float) else 0
            runs[interface].append([1e3 * each / step_count for each in times])
    return {name: tuple(map(median, zip(*rows, strict=True))) for name, rows in runs.items()}


def _measure_memory(
    spec: ModelSpec, device: torch.device, generate: Callable[[SteeredModel], object]
) -> tuple[int, float]:
    """Return the steps and the peak megabytes of `generate`."""
    lm = spec.load_model(device)
    for parameter in lm.model.parameters():
        parameter.detach().sum()  # weights are mapped from disk, and count only once read
    return count_steps(lm, partial(measure_peak_megabytes, partial(generate, lm), device))

"""Times, taken afresh on each run: the batches on disk may have shared the machine."""

import statistics
from dataclasses import replace
from functools import partial

from eval.inpainting.cases import Cases
from eval.inpainting.runner import BATCH, Method, Runner
from eval.tables import format_table
from eval.timing import time_call
from tiramisu.guide import Guide
from tiramisu.masks import NAMED

# Its hole is among the largest, and so among the costliest for the circuit.
_TIMED_MASK = list(NAMED).index("expand1")


def _under(cases: Cases, mask: int, count: int) -> Cases:
    each = len(cases.images) // len(NAMED)
    return cases.rows(slice(mask * each, mask * each + min(count, each)))


def seconds_an_image(runner: Runner, method: Method, cases: Cases, guide: Guide) -> float:
    """Time one batch, under a mask that is new to the circuit."""
    replace(runner, steps=2).fill(method, _under(cases, 0, BATCH))
    guide.pattern.cache_clear()
    batch = _under(cases, _TIMED_MASK, BATCH)
    return time_call(partial(runner.fill, method, batch))[0] / len(batch.images)


def overhead(runner: Runner, guided: Method, plain: Method, cases: Cases, guide: Guide) -> str:
    """Return a table of what the circuit adds to the same sampler, over all the masks."""
    rows = []
    for count, repeats in (BATCH, 1), (1, 3):
        totals = [0.0, 0.0, 0.0]
        for mask in range(len(NAMED)):
            batch, runs = _under(cases, mask, count), []
            for _ in range(repeats):
                guide.pattern.cache_clear()
                methods = plain, guided, guided
                runs.append([time_call(partial(runner.fill, x, batch))[0] for x in methods])
            medians = map(statistics.median, zip(*runs, strict=True))
            totals = [total + median for total, median in zip(totals, medians, strict=True)]
        added = [f"{total / totals[0] - 1:+.1%}" for total in totals[1:]]
        rows.append([str(len(batch.images)), f"{totals[0] / len(NAMED):.2f}", *added])
    return format_table(["Batch", "Seconds, strength 0", "New mask", "Mask seen before"], rows)

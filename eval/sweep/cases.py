"""One feature at several sizes, and its row in the table."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from eval.timing import time_call
from gelato import TooLarge

type Task = Callable[[], object]
# Given a size, it creates the input and returns the task to time.
type TaskFactory = Callable[[int], Task]
_MIN_TOTAL_SECONDS = 0.5
_MAX_RUN_COUNT = 3


class Case(NamedTuple):
    """`sizes` are a small one, a usual one and a large one."""

    name: str
    sizes: tuple[int, int, int]
    create_task: TaskFactory

    def measure_row(self) -> list[str]:
        self.create_task(self.sizes[0])()
        seconds = []
        cells = [self.name, " / ".join(f"{size:,}" for size in self.sizes)]
        for size in self.sizes:
            task = self.create_task(size)
            start = time.perf_counter()
            try:
                seconds.append(_measure_min_time(task))
            except TooLarge:
                return [*cells, f"refused in {_format_duration(time.perf_counter() - start)}", ""]
            cells.append(_format_duration(seconds[-1]))
        return [*cells, f"{seconds[2] / seconds[1]:.1f}x"]


def _measure_min_time(task: Task) -> float:
    times: list[float] = []
    while sum(times) < _MIN_TOTAL_SECONDS and len(times) < _MAX_RUN_COUNT:
        times.append(time_call(task)[0])
    return min(times)


def _format_duration(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def create_command(*arguments: str | Path) -> Task:
    """Return a task that runs a package's command in a new process."""
    command = [sys.executable, "-m", *map(str, arguments), "--device", "cpu"]
    return lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

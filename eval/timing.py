"""Wall time and peak memory of a call."""

import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch


def read_clock() -> float:
    """Return the time in seconds, after any queued CUDA work has finished."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_call[T](function: Callable[[], T]) -> tuple[float, T]:
    """Return the seconds that `function` takes, and its result."""
    start = read_clock()
    result = function()
    return read_clock() - start, result


def measure_median_time(function: Callable[[], object], repeats: int | None = 5) -> float:
    """Return the median seconds of `repeats` calls after a warm-up; None is about 1 s of calls."""
    seconds, _ = time_call(function)
    if repeats is None:
        repeats = min(50, max(3, int(1 / seconds)))
    return statistics.median(time_call(function)[0] for _ in range(repeats))


def measure_peak_megabytes(function: Callable[[], object], device: torch.device) -> float:
    """Return the peak memory of `function`, beyond what is in use before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        function()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak; Linux only
    before = _read_peak_resident_bytes()
    function()
    return (_read_peak_resident_bytes() - before) / 1e6


def _read_peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

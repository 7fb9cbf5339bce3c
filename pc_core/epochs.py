"""The loop over epochs and shuffled batches that every `fit` runs."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from pc_core.processes import ALONE, Processes
from pc_core.random import make_generator


class Epoch(NamedTuple):
    """An epoch's `score`, and its `gain` over the best one before it."""

    score: float
    gain: float


def run_epochs(
    step: Callable[[Tensor], float],
    score: Callable[[float], float],
    *,
    rows: int,
    epochs: int,
    batch_size: int,
    seed: int | None,
    device: torch.device,
    progress: bool,
    processes: Processes = ALONE,
) -> Iterator[Epoch]:
    """Call `step` with each batch's row numbers, and then `score` with the sum of its results."""
    if epochs < 1 or batch_size < 1:
        raise ValueError("epochs and batch_size must be at least 1")
    generator = make_generator(seed, device)
    best = -math.inf
    steps = epochs * -(-rows // batch_size)
    shown = progress and processes.first
    with tqdm(total=steps, desc="fitting", disable=None if shown else True) as bar:
        for _ in range(epochs):
            total = 0.0
            order = torch.randperm(rows, generator=generator, device=device)
            processes.copy_first([order])
            for batch in order.split(batch_size):
                total += step(batch)
                bar.update()
            latest = score(total)
            bar.set_postfix(log_likelihood=latest)
            yield Epoch(latest, latest - best if latest > best or best > -math.inf else 0.0)
            best = max(best, latest)

"""The resumable state of EM."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from pc_core.files import read_if_whole, write_tensors
from pc_core.processes import Processes
from pc_core.stepwise import RunningCounts

_FILE_NAME = "checkpoint.safetensors"
_SCALARS_KEY = "progress"


@dataclass
class TrainingState:
    """The state of EM between two shards.

    Attributes:
        shard_count: the number of shards processed so far, summed over the epochs.
        validation_scores: the pruned model's held-out log-likelihood per token after each epoch.
    """

    counts: RunningCounts
    shard_count: int = 0
    validation_scores: list[float] = field(default_factory=list)


def save_checkpoint(state: TrainingState, directory: Path) -> None:
    """Write `state` into `directory`, atomically."""
    scalars = torch.tensor(_get_scalars(state), dtype=torch.float64)
    write_tensors(directory / _FILE_NAME, {**state.counts.sums, _SCALARS_KEY: scalars})


def load_checkpoint(directory: Path, device: torch.device) -> TrainingState | None:
    """Return the state in `directory`, on `device`; None if its file is missing or damaged."""
    tensors = read_if_whole(directory / _FILE_NAME)
    if tensors is None:
        return None
    scalars = tensors.pop(_SCALARS_KEY).tolist()
    sums = {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}
    return _create_state(sums, scalars)


def broadcast_state(
    state: TrainingState | None, device: torch.device, processes: Processes
) -> TrainingState:
    """Return the first process's `state` in every process, on `device`. The others pass None."""

    def describe_state() -> object:
        assert state is not None
        return _get_scalars(state), {name: sums.shape for name, sums in state.counts.sums.items()}

    scalars, shapes = processes.on_first(describe_state)
    if state is None:
        sums = {name: torch.empty(shape, device=device) for name, shape in shapes.items()}
        state = _create_state(sums, scalars)
    processes.copy_first(state.counts.sums.values())
    return state


def _get_scalars(state: TrainingState) -> list[float]:
    counts = state.counts
    return [counts.scale, counts.seen, counts.total, state.shard_count, *state.validation_scores]


def _create_state(sums: dict[str, Tensor], scalars: list[float]) -> TrainingState:
    scale, processed_tokens, total_tokens, shard_count, *validation_scores = scalars
    counts = RunningCounts(sums, scale, int(processed_tokens), int(total_tokens))
    return TrainingState(counts, int(shard_count), validation_scores)

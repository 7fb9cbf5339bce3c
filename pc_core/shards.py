"""A teacher's samples on disk, a file for each batch, so that a killed run loses one batch.

Only the first process touches the disk, so machines need not share one.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch

from pc_core.errors import InvalidArgument
from pc_core.files import (
    check_writable,
    read_if_whole,
    read_json,
    read_tensors,
    remove_partial_files,
    serialise,
    write_atomically,
    write_json,
)
from pc_core.processes import ALONE, Processes, Tensors

WORK_FOLDER = "work"
_RECIPE = "sampling.json"


def prepare_output(output: Path, kind: str, processes: Processes) -> Path:
    """Check that a model of that `kind` may go in `output`, and return the folder to work in."""
    processes.require_same(output_folder=output)
    processes.on_first(partial(check_writable, output, kind))
    return output / WORK_FOLDER


def recorded_recipe(folder: Path) -> dict[str, Any]:
    """Return how the samples in `folder` were made; nothing if there are none."""
    return read_json(folder / _RECIPE) if (folder / _RECIPE).exists() else {}


class Shards:
    """Numbered batches, each of which depends on the `recipe` and on its number alone.

    Raises:
        InvalidArgument: if `folder` holds samples of another recipe, or the processes differ in it.
    """

    def __init__(self, folder: Path, recipe: dict[str, Any], processes: Processes = ALONE) -> None:
        self._folder, self._processes = folder, processes
        processes.require_same(**recipe)
        processes.on_first(partial(self._claim, recipe))

    def read(self, index: int) -> Tensors:
        """Return a shard; only the first process may ask."""
        return read_tensors(self._path(index))

    def each(self, make: Callable[[int], Tensors], count: int | None = None) -> Iterator[Tensors]:
        """Yield shards from 0 on, to all processes. They `make` the missing ones, one each."""
        processes = self._processes
        for index in _numbers(0, count):
            if missing := processes.on_first(partial(self._next_missing, index, count)):
                own = [serialise(make(number)) for number in processes.share(missing)]
                made = processes.collect(b"".join(own))[: len(missing)]
                if processes.first:
                    for number, content in zip(missing, made, strict=True):
                        write_atomically(self._path(number), content)
                yield safetensors.torch.load(made[0])
            else:
                yield processes.tensors_of_first(partial(self.read, index))

    def _next_missing(self, index: int, count: int | None) -> list[int]:
        """Return a shard to make for each process, from `index` on; none if that one is there."""
        if read_if_whole(self._path(index)) is not None:
            return []
        later = (number for number in _numbers(index + 1, count) if not self._path(number).exists())
        return [index, *itertools.islice(later, self._processes.size - 1)]

    def _claim(self, recipe: dict[str, Any]) -> None:
        if not (earlier := recorded_recipe(self._folder)):
            write_json(self._folder / _RECIPE, recipe)
        elif changed := [name for name in recipe if earlier.get(name) != recipe[name]]:
            raise InvalidArgument(
                f"{self._folder} holds samples made with another {' and '.join(changed)}; "
                "delete it or choose another output folder"
            )
        remove_partial_files(self._folder)

    def _path(self, index: int) -> Path:
        return self._folder / f"shard-{index:06d}.safetensors"


def _numbers(start: int, stop: int | None) -> Iterator[int]:
    return itertools.islice(itertools.count(), start, stop)

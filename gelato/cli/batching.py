"""Reads the tasks of an `--input` file and runs them in batches, isolating each line's errors."""

import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import batched, groupby
from pathlib import Path

from tqdm.auto import tqdm

from gelato.cli.tasks import ConstraintOptions, GenerationTask
from gelato.errors import InvalidInputFile, UserError
from gelato.inputs import KeywordSet, read_keyword_sets


class LineErrorLog:
    """Prints and counts the errors in the lines of the input file `path`."""

    def __init__(self, path: Path | None) -> None:
        self.error_count = 0
        self._path = path

    def report_error(self, line_number: int | None, error: UserError) -> None:
        """Print `error` to standard error. Raise it instead if `line_number` is None."""
        if line_number is None:
            raise error
        self.error_count += 1
        tqdm.write(f"error: {self._path}, line {line_number}: {error}", file=sys.stderr)


def read_tasks(path: Path, options: ConstraintOptions, log: LineErrorLog) -> list[GenerationTask]:
    """Return a task for each valid line of `path`, and report the other lines to `log`.

    Raises:
        UserError: if `options` are invalid, or the file has no valid line.
    """
    # An invalid option is raised once here, rather than reported for every line.
    options.create_task(KeywordSet(["word"]))
    tasks = []
    for line_number, entry in read_keyword_sets(path):
        try:
            if isinstance(entry, InvalidInputFile):
                raise entry
            tasks.append(options.create_task(entry, line_number))
        except UserError as error:
            log.report_error(line_number, error)
    if not tasks:
        raise InvalidInputFile(f"{path} has no usable set of keywords")
    return tasks


def split_batches(
    tasks: Sequence[GenerationTask], max_size: int, model: str | None
) -> Iterator[tuple[int, str, list[GenerationTask]]]:
    """Yield (index of the first task, model name, tasks) for consecutive tasks with one model.

    Args:
        max_size: the maximum number of tasks in a batch.
        model: overrides each task's default model.
    """
    start_index = 0
    for chunk in batched(tasks, max_size):
        for model_name, group in groupby(chunk, lambda task: model or task.default_model):
            batch = list(group)
            yield start_index, model_name, batch
            start_index += len(batch)


def run_with_fallback(
    run_batch: Callable[[list[GenerationTask], int | None], None],
    tasks: list[GenerationTask],
    seed: int | None,
    log: LineErrorLog,
) -> None:
    """Call `run_batch(tasks, seed)`. After a `UserError`, run each task alone, with `seed` + i."""
    try:
        run_batch(tasks, seed)
    except UserError as error:
        if len(tasks) == 1:
            log.report_error(tasks[0].line_number, error)
        else:
            for index, task in enumerate(tasks):
                run_with_fallback(run_batch, [task], None if seed is None else seed + index, log)

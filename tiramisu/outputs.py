"""Output paths, validated before the model runs."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

_WRITE_PERMISSIONS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def get_numbered_paths(path: Path, count: int) -> list[Path]:
    if count == 1:
        return [path]
    return [path.with_stem(f"{path.stem}-{number}") for number in range(1, count + 1)]


def validate_outputs(outputs: list[Path], inputs: Iterable[str | Path | None]) -> None:
    """Refuse an output that is an input under any name, is not writable, or appears twice.

    Args:
        inputs: files, or directories whose files are all inputs. Other values are ignored.
    """
    # `resolve` also collapses `..` after a directory that does not exist yet.
    resolved_outputs = [output.resolve() for output in outputs]
    input_files = [file for source in inputs if source for file in _list_files(Path(source))]
    for output, resolved in zip(outputs, resolved_outputs, strict=True):
        if resolved.exists() and any(resolved.samefile(file) for file in input_files):
            raise ValueError(f"{output} is an input, and is never overwritten; choose another name")
        validate_writable(output)
    if len(set(resolved_outputs)) < len(outputs):
        raise ValueError("two outputs are the same file; they need different names")


def validate_writable(path: Path) -> None:
    """Refuse a `path` that is read-only or not a regular file, or that cannot be created."""
    resolved = path.resolve()
    if resolved.exists():
        if not resolved.is_file():
            raise ValueError(f"{path} is a directory or a special file; give the name of a file")
        # An atomic rename ignores the file's permissions, and `os.access` does so for root.
        if not (resolved.stat().st_mode & _WRITE_PERMISSIONS and os.access(resolved, os.W_OK)):
            raise ValueError(f"{path} is read-only, and is not overwritten; choose another name")
    ancestor = next(parent for parent in resolved.parents if parent.exists())
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise ValueError(f"cannot write {path}: {ancestor} is not a writable directory")


def _list_files(source: Path) -> list[Path]:
    candidates = source.rglob("*") if os.path.isdir(source) else [source]
    return [path for path in candidates if os.path.isfile(path)]

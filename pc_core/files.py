"""Saved models: a folder with `config.json` and one safetensors file."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import FileLock
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import (
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)
from torch import Tensor

from pc_core.errors import InvalidArgument, ModelLoadError

FORMAT_VERSION = 1
CONFIG = "config.json"
_LOCK_FILE = ".pcsteer-save.lock"
_WEIGHTS_PATTERN = f"model-{'[0-9a-f]' * 16}.safetensors"
# The directories of diffusers pipelines and schedulers and of PEFT adapters have no config.json.
_FOREIGN_CONFIGS = "model_index.json", "scheduler_config.json", "adapter_config.json"


def write_atomically(path: Path, content: bytes) -> None:
    """Write `path` so that a kill at any moment leaves either the old file or the new one."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        # A failed write, as on a full disk, names no file.
        named = type(error)(f"cannot write {path}: {error.strerror or error}")
        named.errno = error.errno
        raise named from error
    finally:
        with suppress(OSError):
            partial.unlink()


def remove_partial_files(folder: Path, pattern: str = "*") -> None:
    """Remove what a killed `write_atomically` left in `folder`, for names that match `pattern`."""
    for partial in folder.glob(f".{pattern}.{'[0-9a-f]' * 32}.partial"):
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, (json.dumps(content, indent=2) + "\n").encode())


def digest(value: Any) -> str:
    """Return a short name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def as_options(settings: dict[str, Any]) -> list[str]:
    """Return the words that give a command those settings, for a model's config to record."""
    pairs = ((f"--{name.replace('_', '-')}", str(value)) for name, value in settings.items())
    return [word for pair in pairs for word in pair]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ModelLoadError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelLoadError(f"{path} does not hold a JSON object")
    return content


def serialise(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save({name: t.cpu().contiguous() for name, t in tensors.items()})


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    write_atomically(path, serialise(tensors))


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise ModelLoadError(f"{path} is damaged or cut short: {error}") from error


def read_if_whole(path: Path) -> dict[str, Tensor] | None:
    """Read tensors that can be made again; None if the file is missing or damaged."""
    try:
        return read_tensors(path)
    except (FileNotFoundError, ModelLoadError):
        return None


def check_writable(directory: Path, kind: str) -> None:
    """Refuse a directory that holds anything but a model of this `kind` and format version."""
    if directory.exists() and not directory.is_dir():
        raise InvalidArgument(f"{directory} is a file, not a folder")
    is_other_kind = any((directory / name).exists() for name in _FOREIGN_CONFIGS)
    if (directory / CONFIG).exists():
        config = read_json(directory / CONFIG)
        if "format_version" in config:
            _check_version(directory, config)
        is_other_kind |= "format_version" not in config or config.get("kind") != kind
    if is_other_kind:
        raise InvalidArgument(
            f"{directory} holds another kind of model than {kind!r}; choose an empty directory"
        )


def _check_version(source: str | Path, config: dict[str, Any]) -> None:
    if (version := config["format_version"]) != FORMAT_VERSION:
        raise ModelLoadError(
            f"{source} has format version {version!r}, and this pcsteer reads {FORMAT_VERSION}; "
            "upgrade pcsteer"
        )


def save_model(folder: str | Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Save a model. The weights are named by their hash, so replacing the config commits both.

    Concurrent saves into one directory, from threads or processes, run one after another.
    """
    directory = Path(folder)
    check_writable(directory, config["kind"])
    # safetensors refuses tensors that share memory, as a row and its matrix do.
    content = serialise({name: tensor.clone() for name, tensor in tensors.items()})
    name = _weights_name(hashlib.sha256(content).hexdigest())
    with _lock_directory(directory):
        check_writable(directory, config["kind"])  # another save may have finished meanwhile
        previous = load_config(directory).get("weights") if (directory / CONFIG).exists() else None
        _remove_stray_files(directory, previous)  # first, because they may have filled the disk
        write_atomically(directory / name, content)
        write_json(
            directory / CONFIG, {"format_version": FORMAT_VERSION, **config, "weights": name}
        )
        for path in directory.glob(_WEIGHTS_PATTERN):
            if path.name == previous != name:
                path.unlink(missing_ok=True)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock, which the operating system releases if the process is killed."""
    path = directory / _LOCK_FILE
    with FileLock(path):
        try:
            yield
        finally:
            # A waiter that has opened this file sees that it is unlinked, and creates another.
            with suppress(OSError):
                path.unlink()


def _remove_stray_files(directory: Path, current_weights: object) -> None:
    """Remove what a killed save left. Only weights that are named by their own hash count."""
    for pattern in CONFIG, _WEIGHTS_PATTERN:
        remove_partial_files(directory, pattern)
    for path in directory.glob(_WEIGHTS_PATTERN):
        if path.name != current_weights and path.is_file() and _has_valid_checksum(path):
            path.unlink()


def _has_valid_checksum(path: Path) -> bool:
    with path.open("rb") as file:
        return _weights_name(hashlib.file_digest(file, "sha256").hexdigest()) == path.name


def load_config(source: str | Path) -> dict[str, Any]:
    return read_json(_locate(source, CONFIG))


def load_model(source: str | Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read the config and tensors from a folder or a hub id, ours or Ctrl-G's."""
    while True:
        revision = _get_config_revision(source)
        try:
            return _read_model(source)
        except (ValueError, OSError, RuntimeError):
            # Otherwise a concurrent save replaced the config and removed the weights it named.
            if _get_config_revision(source) == revision:
                raise


def _get_config_revision(source: str | Path) -> tuple[int, int] | None:
    """Return a value that changes whenever a local model is saved; None if there is none."""
    with suppress(OSError):
        status = (Path(source) / CONFIG).stat()
        return status.st_ino, status.st_mtime_ns
    return None


def _read_model(source: str | Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    config = load_config(source)
    if "format_version" not in config:
        # Before any weights are fetched: they may be a whole language model's.
        if "hidden_states" not in config:
            raise ModelLoadError(f"{source} holds another kind of model, not pcsteer's or Ctrl-G's")
        return config, read_tensors(_locate(source, "model.safetensors"))
    _check_version(source, config)
    if not isinstance(name := config.get("weights"), str) or Path(name).name != name:
        raise ModelLoadError(f"the {CONFIG} of {source} does not name a file of weights beside it")
    path = _locate(source, name)
    if not _has_valid_checksum(path):
        raise ModelLoadError(f"{path} is damaged or cut short: its checksum does not match")
    return config, read_tensors(path)


@contextmanager
def interpreting(source: str | Path, kind: str) -> Iterator[None]:
    """Turn whatever goes wrong in making a model of its files' content into one line."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).split("\n")[0]
        raise ModelLoadError(f"{source} does not hold a usable {kind}: {cause}") from error


def require_recorded(config: dict[str, Any], **found: Any) -> None:
    """Refuse weights that differ from what `config` records of them."""
    for name, value in found.items():
        if config.get(name, value) != value:
            raise ModelLoadError(f"its {CONFIG} has {name} {config[name]}, and its weights {value}")


def _weights_name(digest: str) -> str:
    return f"model-{digest[:16]}.safetensors"


def limit_hub_timeout() -> None:
    """Cap `HF_HUB_ETAG_TIMEOUT` at a day; past 24 days, opening a connection overflows `poll`."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)


def _locate(source: str | Path, name: str) -> Path:
    if Path(source).is_dir():
        if not (Path(source) / name).is_file():
            raise ModelLoadError(f"{source} is not a saved model: it has no {name}")
        return Path(source) / name
    limit_hub_timeout()
    try:
        return Path(hf_hub_download(str(source), name))
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise ModelLoadError(f"{source} is neither a folder nor a hub model open to you") from error
    except RemoteEntryNotFoundError as error:
        raise ModelLoadError(f"{source} is not a saved model: it has no {name}") from error
    except LocalEntryNotFoundError as error:
        raise ModelLoadError(
            f"{source} is neither a folder nor in the cache, and the hub cannot be reached"
        ) from error
    except Exception as error:  # a broken download raises the HTTP client's own kinds
        cause = " ".join(str(error).split())
        raise ModelLoadError(f"cannot download {name} of {source}: {cause}") from error

"""Opening a transformers or diffusers model, so that whatever is wrong with it takes one line."""

import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from pc_core.errors import ModelLoadError
from pc_core.files import limit_hub_timeout, read_json

_SETTINGS = "config.json", "index.json", "tokenizer.json"
_TOO_MANY_REQUESTS = 429
# `from_pretrained` patches classes and torch's defaults while it runs, and imports modules lazily.
_LOADING_LOCK = threading.RLock()


@contextmanager
def opening(kind: str, source: str | Path, first_file: str) -> Iterator[dict[str, bool]]:
    """Check a folder or a hub id, and yield the arguments that `from_pretrained` needs for it.

    One thread at a time runs the block.

    Raises:
        ModelLoadError: for any failure in the block; on odd files the libraries raise all kinds.
    """
    cache_only = False
    try:
        if Path(source).is_dir():
            check_folder(Path(source))
        else:
            cache_only = _needs_cache(str(source), first_file)
        with _LOADING_LOCK:
            yield {"local_files_only": cache_only}
    except Exception as error:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        cause = f"it lacks {error}" if isinstance(error, KeyError) else lines[0]
        if cache_only and isinstance(error, OSError):
            cause = "the hub cannot be reached, and the cache has only a part of it"
        raise ModelLoadError(f"cannot load the {kind} {source}: {cause}") from error


def check_folder(folder: Path) -> None:
    """Name a damaged file. The libraries often do not, and they pass over some in silence."""
    # Copies made on macOS have a hidden file of other data beside each one.
    for path in folder.glob("[!.]*"):
        if path.name.endswith(_SETTINGS):
            read_json(path)
        elif path.match("*model*.safetensors"):
            try:
                safetensors.safe_open(path, "pt")
            except safetensors.SafetensorError as error:
                raise ModelLoadError(f"{path} is damaged or cut short: {error}") from error


def check_weights(source: str | Path, report: Mapping[str, Any]) -> None:
    """Refuse weights that the libraries would fill in at random, given their loading report."""
    if misfits := sorted(name for name, *_ in report["mismatched_keys"]):
        raise ModelLoadError(f"its weights do not fit its config: {misfits[0]} has another shape")
    if missing := sorted(report["missing_keys"]):
        raise ModelLoadError(f"its weights do not fit its config: they lack {missing[0]}")
    # Sound checkpoints may have more, such as a head for another task.
    if unused := sorted(report["unexpected_keys"]):
        warnings.warn(
            f"{source} has weights that its config does not use, such as {unused[0]}", stacklevel=2
        )


def _needs_cache(hub_id: str, name: str) -> bool:
    """Ask the hub once. With it down, the libraries would wait half a minute for each file."""
    limit_hub_timeout()
    try:
        url = hf_hub_url(hub_id, name)
        if get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).commit_hash is None:
            raise ConnectionError("something else answers in its place")
        return False
    except HFValidationError as error:
        raise ModelLoadError("it is neither a folder nor a hub id") from error
    except Exception as error:  # the kinds depend on huggingface_hub's HTTP client
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        if status is not None and status < 500 and status != _TOO_MANY_REQUESTS:
            return False
        if isinstance(try_to_load_from_cache(hub_id, name), str):
            return True
        if status is not None:
            return False  # a busy hub is worth the libraries' retries
        cause = " ".join(str(error).split())
        raise ModelLoadError(
            f"it is neither a folder nor in the cache, and the hub cannot be reached ({cause})"
        ) from error

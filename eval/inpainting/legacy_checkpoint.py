"""Reads the tensor data of a pre-1.6 `torch.save` file without unpickling it."""

import io
import pickletools
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

# Magic number, protocol version, system information, the state dict, and its storage keys.
_PICKLE_COUNT = 5


def read_float_storages(path: Path) -> list[Tensor]:
    """Return the flat float32 storages of the state dict in `path`, in the state dict's order.

    The file is five pickles, then each storage as an int64 length and its data. The pickles are
    only tokenized, to find the order of the storage keys; none of their opcodes is executed.

    Raises:
        ValueError: if the file has another layout.
    """
    stream = io.BytesIO(path.read_bytes())
    try:
        *_, state_strings, storage_keys = (_read_strings(stream) for _ in range(_PICKLE_COUNT))
        storages = {key: _read_storage(stream) for key in storage_keys}
    except ValueError as error:
        raise ValueError(f"{path} is not a legacy checkpoint of float32 tensors") from error
    return [storages[key] for key in state_strings if key in storages]


def _read_strings(stream: io.BytesIO) -> list[str]:
    return [value for _, value, _ in pickletools.genops(stream) if isinstance(value, str)]


def _read_storage(stream: io.BytesIO) -> Tensor:
    length = int.from_bytes(stream.read(8), "little")
    return torch.tensor(np.frombuffer(stream.read(4 * length), "<f4", length))

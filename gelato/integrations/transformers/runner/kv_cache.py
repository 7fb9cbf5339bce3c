"""A key-value cache that grows in place. Only this module depends on `DynamicLayer`'s internals."""

from typing import Any

from torch import Tensor
from transformers import Cache, DynamicLayer


class PreallocatedLayer(DynamicLayer):
    """A cache layer that appends in place, whereas `DynamicLayer` copies itself at every token.

    Args:
        keys, values: the initial content, [rows, heads, positions, head size].
        max_new_tokens: the number of further positions to allocate.

    Attributes:
        fixed_length: the number of leading positions that the next reordering does not change.
    """

    def __init__(self, keys: Tensor, values: Tensor, max_new_tokens: int) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self._length = 0
        self.fixed_length = 0
        self._buffers = [
            states.new_empty(*states.shape[:2], states.shape[2] + max_new_tokens, states.shape[3])
            for states in (keys, values)
        ]
        self.update(keys, values)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Append the new positions, and return views of the keys and values of all positions."""
        start = self._length
        self._length += key_states.shape[2]
        for buffer, states in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[: len(states), :, start : self._length] = states
        keys, values = (buffer[: len(key_states), :, : self._length] for buffer in self._buffers)
        self.keys = keys
        self.values = values
        return keys, values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Make row i a copy of row `beam_idx[i]`, from position `fixed_length` on."""
        positions = slice(self.fixed_length, self._length)
        for index, buffer in enumerate(self._buffers):
            selected = buffer[:, :, positions].index_select(0, beam_idx.to(buffer.device))
            if len(selected) > len(buffer):
                self._buffers[index] = buffer.new_empty(len(selected), *buffer.shape[1:])
            self._buffers[index][: len(selected), :, positions] = selected


def preallocate_layers(cache: Cache | None, max_new_tokens: int) -> list[PreallocatedLayer]:
    """Replace the full-attention layers of `cache`, and return the replacements."""
    layers = getattr(cache, "layers", [])
    for index, layer in enumerate(layers):
        if type(layer) is DynamicLayer and layer.is_initialized:
            layers[index] = PreallocatedLayer(layer.keys, layer.values, max_new_tokens)
    return [layer for layer in layers if isinstance(layer, PreallocatedLayer)]


def is_state_space_cache(cache: Cache | None) -> bool:
    """Return whether `cache` has only recurrent state, and so no past positions to mask."""
    layers = getattr(cache, "layers", None)
    return layers is not None and not any(hasattr(layer, "keys") for layer in layers)

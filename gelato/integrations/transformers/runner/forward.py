"""One deterministic, thread-safe call of a language model."""

import inspect
import threading
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from transformers import PreTrainedModel

from gelato.integrations.transformers.cpu_kernels import CpuKernelMode, benefits_from_kernels
from gelato.integrations.transformers.internals import get_cache_argument_names
from gelato.integrations.transformers.runner.architecture import (
    get_input_device,
    get_rope_switch_lengths,
    is_standard_decoder,
    unwrap_model,
)
from gelato.integrations.transformers.runner.evaluation import suspend_training

_MODEL_LOCKS: WeakKeyDictionary[nn.Module, threading.Lock] = WeakKeyDictionary()


class ModelRunner:
    """Calls `model` in evaluation mode, with the arguments that its `forward` accepts.

    Attributes:
        device: the device for inputs.
        cache_name: the name of the cache argument and output; empty if there is none.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.device = get_input_device(model)
        self._rope_switch_lengths = get_rope_switch_lengths(model)
        self._modules = list(model.modules())
        # A wrapper's `forward` hides the arguments.
        base_model = unwrap_model(model)
        self._parameters = inspect.signature(type(base_model).forward).parameters
        cache_names = get_cache_argument_names()
        self.cache_name = next((name for name in cache_names if name in self._parameters), "")
        # LongRoPE writes to its module during a call, and so may an unusual architecture.
        is_mutated = self._rope_switch_lengths or not is_standard_decoder(model)
        self._lock = _MODEL_LOCKS.setdefault(base_model, threading.Lock()) if is_mutated else None

    def crosses_rope_switch(self, min_length: int, max_length: int) -> bool:
        """Return whether inputs of these two lengths get different rotary frequencies."""
        return any(min_length <= length < max_length for length in self._rope_switch_lengths)

    def call_model(self, *, use_cache: bool, **inputs: Any) -> Any:
        """Return the model's output. Entries of `inputs` that it does not accept are dropped."""
        accepted_inputs = {
            name: value for name, value in inputs.items() if name in self._parameters
        }
        kernels = CpuKernelMode() if benefits_from_kernels(inputs["input_ids"]) else nullcontext()
        with self._lock or nullcontext(), suspend_training(self._modules), kernels:
            return self.model(use_cache=use_cache, return_dict=True, **accepted_inputs)

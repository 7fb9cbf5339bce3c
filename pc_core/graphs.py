"""Replaying work as CUDA graphs, where launching its kernels takes longer than running them."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

_DEVICE_TYPES = {"cuda"}
# Capturing costs about as much as two plain runs.
_PLAIN_RUNS = 2
_KEYS_COUNTED = 256
_capturing = threading.Lock()


def has_graphs(device: torch.device) -> bool:
    return device.type in _DEVICE_TYPES


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream that it meets."""
    return torch.cuda.Stream(device)


class Graph[T]:
    """`work` must never wait for the GPU, and all that it reads must stay where it is.

    Each call returns the same objects, written anew.
    """

    def __init__(self, work: Callable[..., T], *inputs: Tensor) -> None:
        self._device, self._graph = inputs[0].device, torch.cuda.CUDAGraph()
        with torch.inference_mode(False), torch.no_grad():
            self._inputs = [given.clone() for given in inputs]
            # `torch.cuda.graph` would also collect garbage and empty the allocator's cache.
            with _capturing, torch.cuda.stream(_side_stream(self._device)):
                self._graph.capture_begin(capture_error_mode="thread_local")
                try:
                    self._result = work(*self._inputs)
                finally:
                    self._graph.capture_end()

    def __call__(self, *inputs: Tensor) -> T:
        for own, given in zip(self._inputs, inputs, strict=True):
            own.copy_(given)
        with torch.cuda.device(self._device):
            self._graph.replay()
        return self._result


class Graphs:
    """The graphs of the work that has come up most recently, and more than twice.

    Attributes:
        lock: to hold from a replay until its result has been read, if threads share this.
    """

    def __init__(self, kept: int = 4) -> None:
        self.lock, self._kept = threading.RLock(), kept
        self._graphs: OrderedDict[Hashable, Graph[Any]] = OrderedDict()
        self._runs: dict[Hashable, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, (self._kept,)  # a copy's tensors lie elsewhere

    def find[T](
        self, key: Hashable, work: Callable[..., T], *inputs: Tensor, now: bool = False
    ) -> Graph[T] | None:
        """Return the graph of `work`, or None if it is to run plainly.

        Args:
            key: all that `work` depends on, beyond its inputs.
            now: capture it the first time.
        """
        if not has_graphs(inputs[0].device):
            return None
        key = key, *((given.shape, given.dtype) for given in inputs)
        if key not in self._graphs:
            runs = self._runs.pop(key, 0)
            if runs < _PLAIN_RUNS and not now:
                if len(self._runs) == _KEYS_COUNTED:
                    self._runs.clear()
                self._runs[key] = runs + 1
                return None
            if len(self._graphs) == self._kept:
                self._graphs.popitem(last=False)
            self._graphs[key] = Graph(work, *inputs)
        self._graphs.move_to_end(key)
        return self._graphs[key]

    def run[T](self, key: Hashable, work: Callable[..., T], *inputs: Tensor) -> T:
        return (self.find(key, work, *inputs) or work)(*inputs)

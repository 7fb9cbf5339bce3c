"""Temporary evaluation mode for a model that threads share."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

_LOCK = threading.Lock()
# For each module that was switched out of training mode, the number of calls that are using it.
_CALL_COUNTS: Counter[nn.Module] = Counter()


@contextmanager
def suspend_training(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Put `modules` in evaluation mode; the last concurrent caller to exit restores each flag."""
    with _LOCK:
        switched = [module for module in modules if module.training or module in _CALL_COUNTS]
        _CALL_COUNTS.update(switched)
        for module in switched:
            module.training = False
    try:
        yield
    finally:
        with _LOCK:
            _CALL_COUNTS.subtract(switched)
            for module in switched:
                if not _CALL_COUNTS[module]:
                    del _CALL_COUNTS[module]
                    module.training = True

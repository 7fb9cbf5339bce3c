"""Triton kernels. Import one only where `runs_kernels` holds.

Triton reads a kernel's annotations as its own types, so only constants have them.
"""

import functools
import os
import shutil
from importlib.util import find_spec

import torch


def runs_kernels(device: torch.device) -> bool:
    """They are used only on request, until they have measured faster on a GPU."""
    return _can_run(device) and os.environ.get("PCSTEER_KERNELS") == "1"


@functools.cache
def _can_run(device: torch.device) -> bool:
    """Triton comes with torch on Linux, and needs a C compiler to launch a kernel."""
    return (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and find_spec("triton") is not None
        and any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"]))
    )

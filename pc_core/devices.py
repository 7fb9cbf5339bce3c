"""Where to compute, in which precision, and the fastest dense product there."""

import os

import torch
from torch import Tensor

from pc_core import onednn
from pc_core.errors import InvalidArgument
from pc_core.launch import place

# Smaller matrices do not repay the kernel that oneDNN builds for each new shape.
_ONEDNN_MIN_ENTRIES = 2**18
_ONEDNN_MIN_PRODUCTS = 2**22


def choose_device(device: str | torch.device | None = None) -> torch.device:
    """Return `device`, or CUDA where there is one and the CPU elsewhere.

    Among launched processes, "cuda" is this one's own GPU, which becomes torch's current one.

    Raises:
        InvalidArgument: if `device` is malformed or not available.
    """
    if device is None:
        # `accelerate launch --cpu` sets this.
        on_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
        device = "cuda" if not on_cpu and torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
        if chosen == torch.device("cuda") and torch.cuda.is_available() and place().size > 1:
            chosen = torch.device("cuda", place().local_rank % torch.cuda.device_count())
            torch.cuda.set_device(chosen)
        torch.empty(0, device=chosen)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InvalidArgument(f"device {device!r} is not available here") from error
    return chosen


def choose_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    """Return the floating-point type that `dtype` is or names.

    Raises:
        InvalidArgument: if it is not a floating-point type.
    """
    chosen = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if chosen is not None and not (isinstance(chosen, torch.dtype) and chosen.is_floating_point):
        raise InvalidArgument(f"dtype must be float32, bfloat16 or float16, not {dtype!r}")
    return chosen


def fast_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 where the hardware multiplies it natively, else float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
        native = bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return torch.bfloat16 if native else torch.float32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`.

    Large float32 products on AVX-512 go through oneDNN, because torch's default BLAS leaves half
    the vector width unused on AMD processors.
    """
    if weight.numel() >= _ONEDNN_MIN_ENTRIES and _suits_onednn(x, weight):
        return onednn.compute_linear(x, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)


def batched_linear(x: Tensor, weights: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `x @ weights.mT` for stacks of matrices."""
    if x[0].numel() * weights.shape[1] >= _ONEDNN_MIN_PRODUCTS and _suits_onednn(x, weights):
        return torch.stack(
            [onednn.compute_linear(*pair) for pair in zip(x, weights, strict=True)], out=out
        )
    return torch.bmm(x, weights.mT, out=out)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        weight.is_cpu
        and weight.dtype == x.dtype == torch.float32
        and x.numel() > 0
        and not (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad))
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )

"""Faster CPU kernels for the products and the attention in a language model's step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pc_core.devices import linear

_MAX_QUERIES_PER_KEY = 8
_MIN_ROWS_WITHOUT_AVX512 = 8


def _compute_single_query_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    **_: Any,
) -> Tensor:
    """Return the attention output for one position; torch's fused kernel is tiled for many.

    Args:
        query: [rows, query heads, queries, head size]. The query heads that share a key head may be
            along either of the middle dimensions.
        key, value: [rows, heads, length, head size].
    """
    row_count, head_count, length, head_size = value.shape
    grouped_query = query.reshape(row_count, head_count, -1, query.shape[-1])
    scores = (key @ grouped_query.mT).mT.float().reshape(*query.shape[:3], length)
    scores *= query.shape[-1] ** -0.5 if scale is None else scale
    if attn_mask is not None:
        scores = scores.where(attn_mask, -torch.inf)
    weights = scores.softmax(-1).to(value.dtype).view(row_count, head_count, -1, length)
    if grouped_query.shape[2] > 1:
        return (weights @ value).view(*query.shape[:3], head_size)
    # The values are read from the cache without a copy, as rows of an embedding table.
    head_stride = value.stride(1) // head_size
    table = value.as_strided(
        ((row_count * head_count - 1) * head_stride + length, head_size), (head_size, 1)
    )
    indices = torch.arange(row_count * head_count)[:, None] * head_stride + torch.arange(length)
    output = functional.embedding_bag(
        indices, table, mode="sum", per_sample_weights=weights.view(-1, length)
    )
    return output.view(row_count, -1, 1, head_size)


def _is_single_query(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if len(args) != 3 or kwargs.get("is_causal") or kwargs.get("dropout_p"):
        return False
    query, _, value = args
    mask = kwargs.get("attn_mask")
    if not query.is_cpu or query.ndim != 4 or query.shape[2] > _MAX_QUERIES_PER_KEY:
        return False
    _, head_count, _, head_size = value.shape
    head_stride = value.stride(1)
    expected_strides = (head_count * head_stride, head_stride, head_size, 1)
    is_row_major = head_stride % head_size == 0 and value.stride() == expected_strides
    return is_row_major and (mask is None or (mask.dtype == torch.bool and mask.shape[-2] == 1))


def _is_plain_tensor(weight: Tensor) -> bool:
    """Quantised and sharded weights are tensor subclasses, with kernels of their own."""
    return type(weight) in (Tensor, torch.nn.Parameter)


def benefits_from_kernels(input_ids: Tensor) -> bool:
    """Return whether a call on `input_ids` [rows, tokens] repays intercepting every operation."""
    row_count, token_count = input_ids.shape
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    is_large = has_avx512 or row_count >= _MIN_ROWS_WITHOUT_AVX512
    return token_count > 1 or (input_ids.is_cpu and is_large)


class CpuKernelMode(TorchFunctionMode):
    """Substitutes these kernels in the calling thread only, without modifying the model."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention and _is_single_query(args, kwargs):
            return _compute_single_query_attention(*args, **kwargs)
        if func is functional.linear and not kwargs and _is_plain_tensor(args[1]):
            # Given the last positions of a batch as a view, torch copies the weight for each row.
            return linear(args[0].contiguous(), *args[1:])
        if func is torch.addmm and not kwargs and args[0].ndim == 1 and _is_plain_tensor(args[2]):
            return linear(args[1], args[2].T, args[0])
        return func(*args, **kwargs)

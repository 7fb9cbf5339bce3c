"""One pass over dense emissions on a GPU's tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_TOKENS = 128
_ROWS, _STATES, _WARPS, _STAGES = 64, 32, 4, 3


def compute_sums(
    by_token: Tensor,
    tokens: Tensor,
    classes: Tensor,
    beliefs: Tensor,
    weighted: Tensor,
    choices: Tensor,
) -> Tensor:
    """Return the sums [V, 2 * rows] of `ClassEmissions.compute_sums`, from factors rounded to TF32.

    Args:
        tokens: [blocks, BLOCK_TOKENS], padded with -1. Each block is of one of the `classes`.
    """
    (count, states), size = beliefs.shape, 16 if len(beliefs) <= 16 else _ROWS
    sums = beliefs.new_empty(len(by_token), 2 * count)
    with torch.cuda.device_of(sums):
        _compute_sums_kernel[triton.cdiv(count, size), len(tokens)](
            *(sums, by_token, tokens, classes, beliefs.contiguous(), weighted, choices, count),
            *(states, BLOCK_TOKENS, size, _STATES),
            num_warps=_WARPS,
            num_stages=_STAGES,
        )
    return sums


@triton.jit(do_not_specialize=["R"])
def _compute_sums_kernel(
    sums, by_token, blocks, classes, beliefs, weighted, choices, R,
    H: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, STATES: tl.constexpr,
):  # fmt: skip
    rows, block = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    tokens = tl.load(blocks + block * TOKENS + tl.arange(0, TOKENS))[:, None]
    chosen = tl.load(choices + tl.load(classes + block) * R + rows, rows < R, 0)
    joint, marginal = tl.zeros([TOKENS, ROWS], tl.float32), tl.zeros([TOKENS, ROWS], tl.float32)
    for start in range(0, H, STATES):
        states = start + tl.arange(0, STATES)
        emitted = tl.load(
            by_token + tokens * H + states[None, :], (tokens >= 0) & (states < H)[None, :], 0.0
        )
        mask = (states < H)[:, None] & (rows < R)[None, :]
        belief = tl.load(beliefs + rows[None, :] * H + states[:, None], mask, 0.0)
        product = tl.load(weighted + chosen[None, :] * H + states[:, None], mask, 0.0)
        joint, marginal = tl.dot(emitted, product, joint), tl.dot(emitted, belief, marginal)
    pointers, store_mask = (
        sums + tokens * 2 * R + rows[None, :],
        (tokens >= 0) & (rows < R)[None, :],
    )
    tl.store(pointers, joint, store_mask)
    tl.store(pointers + R, marginal, store_mask)

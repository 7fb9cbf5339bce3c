"""Checking an HMM's parameters, and their form on disk."""

from typing import Any

import torch
from torch import Tensor

from pc_core.gradient_guard import require_no_gradient, unwrap_tensor
from pc_core.matrices import Matrix, SparseRankOne, lower_bound

_SUM_TOLERANCE = 1e-3
# bfloat16 rounds a log-probability between -16 and -32 by up to 1/16.
_HALF_PRECISION_SUM_TOLERANCE = 0.07


def checked(initial: Any, transition: Any, emission: Any) -> tuple[Tensor, Matrix, Matrix]:
    """Return the parameters as tensors of one precision: float64 if any is, else float32."""
    given = initial, transition, emission
    for name, part in zip(("initial", "transition", "emission"), given, strict=True):
        for tensor in vars(part).values() if isinstance(part, SparseRankOne) else [part]:
            require_no_gradient(tensor, name)
    devices = {part.device for part in given if isinstance(part, Matrix)}
    if len(devices) > 1:
        raise ValueError(f"the parameters are on different devices: {sorted(map(str, devices))}")
    device = devices.pop() if devices else None
    double = any("float64" in str(getattr(part, "dtype", "")) for part in given)
    dtype = torch.float64 if double else torch.float32
    initial, transition, emission = (
        part.to(dtype=dtype)
        if isinstance(part, SparseRankOne)
        else unwrap_tensor(torch.as_tensor(part, dtype=dtype, device=device).detach())
        for part in given
    )
    shapes = [list(part.shape) for part in (initial, transition, emission)]
    if (
        [len(shape) for shape in shapes] != [1, 2, 2]
        or not shapes[1] == shapes[0] * 2 == shapes[2][:1] * 2
        or 0 in shapes[2]
    ):
        raise ValueError(f"the shapes must be [H], [H, H] and [H, V], not {shapes}")
    if isinstance(emission, Tensor):
        emission = emission.T.contiguous().T  # queries read it token by token
    for name, rows in (
        ("initial", initial[None]),
        ("transition", transition),
        ("emission", emission),
    ):
        if not lower_bound(rows) >= 0:
            raise ValueError(f"{name} holds a negative number or NaN; pass probabilities, not logs")
        sums = (
            rows.sum(1) if isinstance(rows, Tensor) else rows @ initial.new_ones(rows.shape[1], 1)
        )
        worst = int((sums - 1).abs().argmax())
        if not abs(float(sums[worst]) - 1) <= _SUM_TOLERANCE:
            raise ValueError(f"row {worst} of {name} sums to {float(sums[worst]):.6g}, not 1")
    return initial, transition, emission


def to_saved(initial: Tensor, transition: Matrix, emission: Matrix) -> dict[str, Tensor]:
    tensors = {"initial": initial}
    for name, matrix in ("transition", transition), ("emission_by_token", emission.T):
        if isinstance(matrix, Tensor):
            tensors[name] = matrix
        else:
            tensors |= {f"{name}.{part}": value for part, value in matrix.to_tensors().items()}
    return tensors


def from_saved(
    config: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[Tensor, Matrix, Matrix, dict[str, Any]]:
    """Return the parameters and the metadata from our files or from Ctrl-G's."""
    if {"alpha_exp", "beta", "gamma"} <= tensors.keys():
        by_token = tensors["beta"].T.contiguous().float().exp_()
        metadata = {"end_token": config.get("eos_token_id")}
        # A copy, so that the mapped file and its emissions can leave memory.
        transition: Matrix = tensors["alpha_exp"].clone()
        if tensors["beta"].dtype.itemsize == 2:
            _renormalize_rows(by_token.T)
        if tensors["alpha_exp"].dtype.itemsize == 2:
            transition = _renormalize_rows(tensors["alpha_exp"].float())
        return tensors["gamma"].float().softmax(0), transition, by_token.T, metadata
    if config.get("kind") != "hmm":
        raise ValueError("its config.json describes another kind of model")

    def matrix(name: str) -> Matrix:
        if name in tensors:
            return tensors[name]
        parts = {key.partition(".")[2]: tensors[key] for key in tensors if key.startswith(name)}
        return SparseRankOne.from_tensors(**parts)

    transition, emission = matrix("transition"), matrix("emission_by_token").T
    return tensors["initial"], transition, emission, config.get("metadata", {})


def _renormalize_rows(matrix: Tensor) -> Tensor:
    """Undo half-precision rounding of the row sums, in place; larger errors are left to refuse."""
    sums = matrix.sum(1, keepdim=True)
    return matrix.div_(sums.where((sums - 1).abs() <= _HALF_PRECISION_SUM_TOLERANCE, 1))

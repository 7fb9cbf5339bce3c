"""The recursions along an HMM's chain.

Each takes the likelihoods p(token | state), one [rows, H] tensor for each position, with rows that
have ended dropped from the end.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pc_core.matrices import Matrix, matmul

_CHUNK_ENTRIES = {True: 2**18, False: 2**26}  # by whether the device is the CPU


class Step(NamedTuple):
    predicted: Tensor  # p(state | earlier tokens)
    filtered: Tensor  # p(state | tokens up to this one)
    evidence: Tensor  # p(token | earlier tokens)


def forward(initial: Tensor, transition: Matrix, likelihoods: Iterable[Tensor]) -> Iterator[Step]:
    """Filter in probabilities, rescaled at each position. An impossible row turns to zeros."""
    filtered = None
    for likelihood in likelihoods:
        if filtered is None:
            predicted = initial.expand_as(likelihood)
        else:
            predicted = matmul(filtered[: len(likelihood)], transition)
        joint = likelihood * predicted
        evidence = joint.sum(1)
        filtered = joint / evidence.clamp(min=torch.finfo(joint.dtype).tiny)[:, None]
        yield Step(predicted, filtered, evidence)


def backward(
    transition: Matrix, predicted: list[Tensor], filtered: list[Tensor], dtype: torch.dtype
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield, last first, each position, its posterior, and that divided by its prediction."""
    ratio = None
    for position in reversed(range(len(filtered))):
        posterior = filtered[position].to(dtype, copy=True)
        if ratio is not None:
            posterior[: len(ratio)] *= matmul(ratio, transition.T)
        ratio = posterior / predicted[position].clamp(min=torch.finfo(dtype).tiny)
        yield position, posterior, ratio


def _log_products(x: Tensor, log_matrix: Tensor) -> Iterator[Tensor]:
    for rows in x.split(max(1, _CHUNK_ENTRIES[x.is_cpu] // log_matrix.numel())):
        yield rows[:, :, None] + log_matrix


def _log_matmul(x: Tensor, log_matrix: Tensor) -> Tensor:
    return torch.cat([terms.logsumexp(1) for terms in _log_products(x, log_matrix)])


def _normalised(logs: Tensor) -> tuple[Tensor, Tensor]:
    total = logs.logsumexp(1)
    return logs - total.nan_to_num(neginf=0)[:, None], total


def log_forward(
    initial: Tensor, transition: Tensor, likelihoods: Iterable[Tensor]
) -> Iterator[Step]:
    """`forward` with every result as a logarithm: far slower, but nothing underflows."""
    log_transition = transition.log()
    filtered = None
    for likelihood in likelihoods:
        if filtered is None:
            predicted = initial.log().expand_as(likelihood)
        else:
            predicted = _log_matmul(filtered[: len(likelihood)], log_transition)
        filtered, evidence = _normalised(predicted + likelihood.log())
        yield Step(predicted, filtered, evidence)


def log_backward(transition: Tensor, steps: list[Step]) -> Iterator[tuple[int, Tensor]]:
    """Yield, last first, each position and its posterior, from the steps of `log_forward`."""
    log_transposed = transition.log().T
    ratio = None
    for position, step in reversed(list(enumerate(steps))):
        posterior = step.filtered.clone()
        if ratio is not None:
            posterior[: len(ratio)] += _log_matmul(ratio, log_transposed)
        posterior, _ = _normalised(posterior)
        ratio = posterior - step.predicted.nan_to_num(neginf=0)
        yield position, posterior.exp()


def viterbi(
    initial: Tensor, transition: Tensor, likelihoods: Iterable[Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the likeliest states [N, T], -1 past a row's end, and their joint log-probability."""
    log_transition = transition.log()
    remaining = iter(likelihoods)
    scores = initial.log() + next(remaining).log()
    earlier, shifts = [], []
    for likelihood in remaining:
        # Scores are kept near zero, where float32 can still tell close paths apart.
        shifts.append(scores.amax(1).nan_to_num(neginf=0))
        scores -= shifts[-1][:, None]
        earlier.append(scores[: len(likelihood)].clone())
        # Finding where a maximum lies is slower than finding its value, so only the path asks.
        best = [terms.amax(1) for terms in _log_products(earlier[-1], log_transition)]
        scores[: len(likelihood)] = torch.cat(best) + likelihood.log()
    last, state = scores.max(1)
    path = state.new_full((len(state), len(earlier) + 1), -1)
    for position, before in reversed(list(enumerate(earlier, 1))):
        live = state[: len(before)]
        path[: len(before), position] = live
        live.copy_((before + log_transition.T[live]).argmax(1))
    path[:, 0] = state
    return path, torch.stack([last, *shifts]).sum(0)

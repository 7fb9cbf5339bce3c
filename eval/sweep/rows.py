"""Circuits over 16 columns of 4 categories, and HMMs of 16 states over sequences of 16 tokens."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

import pc_core
from eval.sweep.cases import Case

_ROWS, _LENGTHS = (10, 100_000, 1_000_000), (10, 1000, 10_000)
_COLUMNS, _CATEGORIES, _LATENTS = 16, 4, 16


def rows() -> list[Case]:
    hmm = pc_core.HMM.random(_LATENTS, _CATEGORIES, seed=0, device="cpu")
    data = cache(lambda count: hmm.sample(count, _COLUMNS, seed=0))
    circuit, tree = pc_core.hclt(data(1000), _LATENTS), pc_core.chow_liu(data(1000))

    def gappy(count: int) -> Tensor:
        return data(count).float().where(data(count).roll(1, 0) > 0, torch.nan)

    def over(name: str, work: Callable[[Tensor], object], make: Callable[[int], Tensor]) -> Case:
        return Case(f"rows, {name}", _ROWS, lambda count: partial(work, make(count)))

    def along(name: str, query: Callable[[Tensor], object]) -> Case:
        return Case(f"length, {name}", _LENGTHS, lambda n: partial(query, hmm.sample(1, n, seed=0)))

    learner = pc_core.HMM.random(_LATENTS, _CATEGORIES, seed=1, device="cpu")
    return [
        over("`chow_liu`", pc_core.chow_liu, data),
        over("`hclt`", partial(pc_core.hclt, latents=_LATENTS), data),
        over("`Circuit.log_prob`", circuit.log_prob, data),
        over("`Circuit.marginals`", circuit.marginals, gappy),
        over("`Circuit.map` of a tree", tree.map, gappy),
        Case("rows, `Circuit.sample`", _ROWS, lambda n: partial(circuit.sample, n, seed=0)),
        over("`Circuit.fit`, one epoch", partial(circuit.fit, epochs=1, progress=False), data),
        over("`HMM.log_prob`", hmm.log_prob, data),
        over("`HMM.smooth`", hmm.smooth, data),
        over("`HMM.viterbi`", hmm.viterbi, data),
        Case("rows, `HMM.sample`", _ROWS, lambda n: partial(hmm.sample, n, _COLUMNS, seed=0)),
        over("`HMM.fit`, one epoch", partial(learner.fit, epochs=1, progress=False), data),
        along("`HMM.log_prob`", hmm.log_prob),
        along("`HMM.viterbi`", hmm.viterbi),
    ]

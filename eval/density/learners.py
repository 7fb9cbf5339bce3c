"""The structure learners on the binary sets: their fit, and their speed."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import pc_core
from eval.density import spflow_peer as peer
from eval.density.binary import mean_log_prob, splits
from eval.timing import measure_median_time, time_call
from pc_core import Circuit

NAMES = "Chow-Liu tree", "cutset network", "LearnSPN", "bagged cutset networks", "bagged LearnSPN"
SETS = ["nltcs", "plants", "baudio", "dna", "book"]
TIMED_SETS = ["nltcs", "msnbc", "plants"]
_DEPTHS, _MIN_ROWS, _MEMBERS = (2, 4, 6), (30, 100), 5
_TREE_ROWS, _TREE_COLUMNS = 2000, 500

type Learner = Callable[[Tensor], Circuit]


def fits(name: str, folder: Path, device: torch.device) -> list[float]:
    """Return the test log-likelihood a row of each of NAMES."""
    train, valid, test = splits(name, folder, device)

    def best(learners: Iterable[Learner]) -> tuple[Learner, Circuit]:
        learnt = ((learn, learn(train)) for learn in learners)
        return max(learnt, key=lambda pair: mean_log_prob(pair[1], valid))

    chosen = [
        best(partial(pc_core.cutset_network, depth=depth, categories=2) for depth in _DEPTHS),
        best(partial(pc_core.learn_spn, min_rows=rows, categories=2) for rows in _MIN_ROWS),
    ]
    circuits = [pc_core.chow_liu(train, categories=2), *(circuit for _, circuit in chosen)]
    circuits += [pc_core.bagging(learn, train, _MEMBERS, valid=valid) for learn, _ in chosen]
    return [mean_log_prob(circuit, test) for circuit in circuits]


class Timing(NamedTuple):
    """The seconds of `learning` and of `scoring` the test rows, and their mean log-likelihood."""

    name: str
    learning: float | None
    scoring: float
    fit: float


@torch.no_grad()
def against_spflow(name: str, folder: Path) -> Iterator[Timing]:
    """A better fit takes a larger circuit, so each side is also timed at the other's fit."""
    train, valid, test = splits(name, folder, torch.device("cpu"))

    def timing(label: str, learning: float | None, score: Callable[[], Any]) -> Timing:
        return Timing(label, learning, measure_median_time(score, None), float(score().mean()))

    def time_learner(label: str, **options: Any) -> Timing:
        seconds, circuit = time_call(lambda: pc_core.learn_spn(train, **options))
        return timing(label, seconds, partial(circuit, test))

    default = pc_core.learn_spn(train)
    yield time_learner("pcsteer, defaults")
    if not peer.AVAILABLE:
        return
    rows, held_out, given = (part.double().numpy() for part in (train, valid, test))
    twin = peer.converted(default.root)
    yield timing("SPFlow, that same circuit", None, partial(peer.log_prob, twin, given))
    peer.learn(rows[:300, :4])  # so that importing is not timed
    seconds, peer_model = time_call(lambda: peer.learn(rows))
    yield timing("SPFlow, defaults", seconds, partial(peer.log_prob, peer_model, given))
    goal, least = peer.log_prob(peer_model, held_out).mean(), len(train)
    while least > 2 and mean_log_prob(pc_core.learn_spn(train, min_rows=least), valid) < goal:
        least //= 2
    yield time_learner(f"pcsteer, min_rows={least:,}", min_rows=least)


def kl_seconds() -> float:
    """Two samples of one noisy chain give trees of the same shape."""
    random = torch.Generator().manual_seed(0)
    p, q = (
        pc_core.chow_liu(
            (torch.rand(_TREE_ROWS, _TREE_COLUMNS, generator=random) < flip).cumsum(1) % 2
        )
        for flip in (0.1, 0.15)
    )
    return time_call(lambda: pc_core.kl(p, q))[0]

"""The twenty binary benchmarks."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from eval.data import binary_set
from pc_core import Circuit, Sum, hclt

# The best circuit on each set: Vergari, Choi, Peharz and Van den Broeck, AAAI 2020 tutorial.
PUBLISHED = {
    "nltcs": -5.99,
    "msnbc": -6.04,
    "kdd": -2.12,
    "plants": -11.84,
    "baudio": -39.39,
    "jester": -51.29,
    "bnetflix": -55.71,
    "accidents": -26.89,
    "tretail": -10.72,
    "pumsb_star": -22.15,
    "dna": -79.88,
    "kosarek": -10.52,
    "msweb": -9.62,
    "book": -33.82,
    "tmovie": -50.34,
    "cwebkb": -149.20,
    "cr52": -81.87,
    "c20ng": -151.02,
    "bbc": -229.21,
    "ad": -14.00,
}
_SMOOTHINGS, _LATENTS, _MOST_TREES = (1.0, 0.2), (16, 32, 64, 128), 6
# A larger model is tried only while the last one gained this many nats a row.
_WORTHWHILE = 0.05
_MOST_WEIGHTS = 2**21


class Result(NamedTuple):
    """The test log-likelihoods a row of one `tree` and of the `mixture` of `trees`."""

    name: str
    tree: float
    mixture: float
    latents: int
    smoothing: float
    trees: int


class Candidate(NamedTuple):
    score: float
    latents: int
    smoothing: float
    circuit: Circuit


@torch.no_grad()
def mean_log_prob(circuit: Circuit, rows: Tensor) -> float:
    return float(circuit.log_prob(rows).double().mean())


def _fitted(train: Tensor, valid: Tensor, latents: int, smoothing: float, seed: int) -> Candidate:
    """Seeds above 0 choose the tree on a bootstrap sample, so that trees differ."""
    drawn = torch.randint(len(train), (len(train),), generator=torch.Generator().manual_seed(seed))
    circuit = hclt(train[drawn] if seed else train, latents, categories=2, seed=seed)
    history = circuit.fit(
        train,
        valid,
        epochs=30,
        batch_size=max(256, len(train) // 20),
        step_size=0.8,
        smoothing=smoothing,
        seed=seed,
        progress=False,
    )
    return Candidate(max(history), latents, smoothing, circuit)


def best_tree(train: Tensor, valid: Tensor) -> Candidate:
    tried = [_fitted(train, valid, _LATENTS[0], smoothing, 0) for smoothing in _SMOOTHINGS]
    best = max(tried, key=lambda candidate: candidate.score)
    for latents in _LATENTS[1:]:
        if train.shape[1] * latents**2 > _MOST_WEIGHTS:
            break
        larger = _fitted(train, valid, latents, best.smoothing, 0)
        if larger.score < best.score + _WORTHWHILE:
            break
        best = larger
    return best


def mixed(first: Candidate, train: Tensor, valid: Tensor) -> tuple[Circuit, int]:
    """Return an equal mixture of `first` and more trees like it, and their number."""
    roots, best, score = [first.circuit.root], first.circuit, first.score
    for seed in range(1, _MOST_TREES):
        root = _fitted(train, valid, first.latents, first.smoothing, seed).circuit.root
        mixture = Circuit(Sum([*roots, root])).to(train.device)
        gain = mean_log_prob(mixture, valid) - score
        if gain > 0:
            roots, best, score = [*roots, root], mixture, score + gain
        if gain < _WORTHWHILE:
            break
    return best, len(roots)


def splits(name: str, folder: Path, device: torch.device) -> list[Tensor]:
    return [binary_set(name, split, folder).to(device) for split in ("train", "valid", "test")]


def run(name: str, folder: Path, device: torch.device) -> Result:
    train, valid, test = splits(name, folder, device)
    first = best_tree(train, valid)
    mixture, trees = mixed(first, train, valid)
    scores = mean_log_prob(first.circuit, test), mean_log_prob(mixture, test)
    return Result(name, *scores, first.latents, first.smoothing, trees)

"""Flow leaves against Gaussian ones in the same structure, on curved densities and real tables."""

import math
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from eval.density.binary import mean_log_prob
from pc_core import Circuit, flow_circuit, hclt

_ROWS, _NOISE = 10_000, 0.05
_LATENTS, _FEW_ROWS_LATENTS = (12,), (2, 4, 8)
_STARTS, _PIECES, _STEP_SIZES = 3, (4, 16), (0.003, 0.02)
_EPOCHS = 50
_DRAWN = 2000
_DIAMOND_STEPS = {
    "carat": 0.01,
    "price": 1,
    "depth": 0.1,
    "table": 1,
    "x": 0.01,
    "y": 0.01,
    "z": 0.01,
}


def _curve(place: Callable[[Any], list[Any]]) -> Callable[[], np.ndarray]:
    def draw() -> np.ndarray:
        random = np.random.default_rng(0)
        points = np.stack(place(random.uniform(0, 2 * math.pi, _ROWS)), 1)
        return points + random.normal(0, _NOISE, points.shape)

    return draw


def _diamonds() -> np.ndarray:
    """Rows of ggplot2's table. Noise undoes the rounding, on which a density could pile up."""
    from plotnine.data import diamonds

    rows, random = diamonds[[*_DIAMOND_STEPS]].to_numpy(), np.random.default_rng(0)
    noise = random.uniform(-0.5, 0.5, rows.shape) * [*_DIAMOND_STEPS.values()]
    return _standardised(random.permutation(rows + noise)[:_ROWS])


def _breast_cancer() -> np.ndarray:
    """Wolberg, Street and Mangasarian's 569 rows of 30 measurements."""
    from sklearn.datasets import load_breast_cancer

    return _standardised(np.random.default_rng(0).permutation(load_breast_cancer().data))


def _standardised(rows: np.ndarray) -> np.ndarray:
    train = rows[: len(rows) * 3 // 5]
    return np.asarray((rows - train.mean(0)) / train.std(0))


SETS = {
    "ring": _curve(lambda t: [np.cos(t), np.sin(t)]),
    "spiral": _curve(lambda t: [t * np.cos(1.5 * t) / 4, t * np.sin(1.5 * t) / 4]),
    "helix": _curve(lambda t: [np.cos(2 * t), np.sin(2 * t), t / 2]),
    "knot": _curve(
        lambda t: [np.sin(t) / 2 + np.sin(2 * t), np.cos(t) / 2 - np.cos(2 * t), np.sin(3 * t) / 2]
    ),
    "diamonds": _diamonds,
    "breast cancer": _breast_cancer,
}


class Result(NamedTuple):
    """Test log-likelihoods a row; the flows' `gain` and its standard `error`; rows to draw."""

    name: str
    scores: list[float]
    gain: float
    error: float
    samples: list[Tensor]


def compare(train: Tensor, valid: Tensor, sizes: tuple[int, ...]) -> list[Circuit]:
    """Return the best Gaussian circuit and the best flow circuit of the same structure.

    Both go on by Adam from the same start, which is the best of several EM fits.
    """

    def fitted(circuit: Circuit, **options: object) -> Circuit:
        circuit.fit(train, valid, epochs=_EPOCHS, patience=5, progress=False, **options)
        return circuit

    def score(circuit: Circuit) -> float:
        return mean_log_prob(circuit, valid)

    starts = (hclt(train, size, seed=seed) for size, seed in product(sizes, range(_STARTS)))
    start = max(map(fitted, starts), key=score)
    gaussians = [
        fitted(
            Circuit(start.root, dtype=train.dtype).to(train.device), method="adam", step_size=step
        )
        for step in _STEP_SIZES
    ]
    flows = [
        fitted(flow_circuit(start, pieces=pieces), step_size=step)
        for pieces, step in product(_PIECES, _STEP_SIZES)
    ]
    return [max([start, *gaussians], key=score), max(flows, key=score)]


def run(name: str, device: torch.device) -> Result:
    rows = torch.tensor(SETS[name](), dtype=torch.float32, device=device)
    train, valid, test = rows.tensor_split([len(rows) * 3 // 5, len(rows) * 4 // 5])
    circuits = compare(train, valid, _LATENTS if len(rows) == _ROWS else _FEW_ROWS_LATENTS)
    gaussian, flow = (circuit.log_prob(test).detach() for circuit in circuits)
    error = float((flow - gaussian).std()) / math.sqrt(len(test))
    shown = rows[:_DRAWN]
    samples = [shown, *(circuit.sample(len(shown), seed=0) for circuit in circuits)]
    scores = [float(gaussian.mean()), float(flow.mean())]
    return Result(name, scores, scores[1] - scores[0], error, [own.cpu() for own in samples])


def plot(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2.3 * len(results), 7), layout="constrained")
    for column, result in enumerate(results):
        data = result.samples[0]
        shown = torch.arange(data.shape[1] if data.shape[1] <= 3 else 2)
        low, high = data[:, shown].quantile(torch.tensor([0.01, 0.99]), 0)
        limits = torch.stack([low - (high - low) / 4, high + (high - low) / 4], 1).tolist()
        titles = [
            result.name,
            *map("{} leaves: {:.2f}".format, ["Gaussian", "flow"], result.scores),
        ]
        for row, (rows, title) in enumerate(zip(result.samples, titles, strict=True)):
            place, projection = row * len(results) + column + 1, {3: "3d"}.get(len(shown))
            axes = figure.add_subplot(3, len(results), place, projection=projection)
            axes.plot(*rows[:, shown].T.numpy(), ".", markersize=1.5, color=f"C{row}")
            axes.set_title(title, fontsize=10)
            for axis, own in zip("xyz", limits, strict=False):
                axes.set(**{f"{axis}lim": own, f"{axis}ticks": []})
    figure.savefig(path, dpi=80)

"""Circuits against cirkit and PyJuice: queries, training, memory and structure learning."""

import gc
import math
import multiprocessing
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

import pc_core
from eval.speed import cirkit_peer as peer
from eval.speed import pyjuice_peer
from eval.speed.figures import Figure
from eval.timing import measure_median_time, measure_peak_megabytes, time_call
from pc_core import Bernoulli, Circuit, Node, Product, Sum
from pc_core.circuits.nodes import in_order

LATENTS = 32, 64, 128, 256
_STRUCTURES = "quad tree", "HCLT"
_SIDE, _ROWS, _STEPS, _SAMPLES = 28, 256, 32, 4
_EPOCH_BATCH, _EPOCH_STEPS, _EPOCHS = 512, 117, 3
_STORAGE = {"em": peer.PROBABILITIES, "adam": peer.SOFTMAX}


def images(count: int, device: torch.device) -> Tensor:
    """Return flattened 8-bit pictures of smooth noise, which have a deep Chow-Liu tree."""
    noise = torch.randn(count, 1, _SIDE + 4, _SIDE + 4, generator=torch.Generator().manual_seed(0))
    smooth = torch.nn.functional.avg_pool2d(noise, 5, 1)
    return (smooth * 300 + 128).clamp(0, 255).flatten(1).to(device, torch.uint8)


def _build(structure: str, latents: int, rows: Tensor) -> Circuit:
    if structure == "HCLT":
        return pc_core.hclt(rows, latents)
    return pc_core.quad_tree((1, _SIDE, _SIDE), 256, latents).to(rows.device)


def _milliseconds(work: Callable[[], object]) -> float:
    return 1000 * measure_median_time(work, None)


@torch.no_grad()
def _likelihoods(circuit: Circuit, cases: dict[str, Tensor]) -> list[Figure]:
    """cirkit's time is that of its faster way to store parameters."""
    peer_times: dict[str, list[float]] = {name: [] for name in cases}
    for stored in (peer.LOGITS, peer.PROBABILITIES) if peer.AVAILABLE else ():
        twin = peer.compiled(circuit.root, stored, circuit.categories.device)
        for name, rows in cases.items():
            missing = rows.isnan() if rows.isnan().any() else None
            if missing is not None and stored == peer.LOGITS:
                continue  # cirkit 0.3.1 fails on the shape of the logits' integral
            query = partial(peer.log_prob, twin, rows.nan_to_num().long(), missing)
            torch.testing.assert_close(query(), circuit.log_prob(rows), rtol=1e-4, atol=1e-4)
            peer_times[name].append(_milliseconds(query))
    return [
        Figure(
            name, _milliseconds(partial(circuit, rows)), min(peer_times[name], default=None), "ms"
        )
        for name, rows in cases.items()
    ]


def _fit(circuit: Circuit, rows: Tensor, method: str) -> None:
    circuit.fit(rows, method=method, epochs=1, batch_size=_ROWS, progress=False)


def _training_step(name: str, circuit: Circuit, rows: Tensor, method: str) -> Figure:
    """Ours is the whole of `fit`, with its set-up, over the steps; theirs is a warm step alone."""
    peer_value = None
    if peer.AVAILABLE:
        step = peer.trainer(peer.compiled(circuit.root, _STORAGE[method], rows.device), method)
        peer_value = _milliseconds(partial(step, rows[:_ROWS].long()))
        del step
        gc.collect()
    return Figure(
        name, 1000 * time_call(lambda: _fit(circuit, rows, method))[0] / _STEPS, peer_value, "ms"
    )


def tensorised(device: torch.device, sizes: list[int]) -> Iterator[Figure]:
    rows = images(_ROWS * _STEPS, device)
    batch = rows[:_ROWS]
    hidden = torch.rand(batch.shape, generator=torch.Generator().manual_seed(1)) < 0.5
    cases = {"likelihood": batch, "marginal": batch.where(~hidden.to(device), torch.nan)}
    for structure in _STRUCTURES:
        for latents in sizes:
            circuit, name = _build(structure, latents, rows), f"{structure}, {latents} latents"
            named = {f"{name}, {query}": given for query, given in cases.items()}
            yield from _likelihoods(circuit, named)
            for method, label in ("em", "EM"), ("adam", "Adam"):
                yield _training_step(f"{name}, {label} step", circuit, rows, method)


def epochs(device: torch.device, sizes: list[int]) -> Iterator[Figure]:
    """Ours is the whole of `fit`, with its set-up, over the epochs; theirs is a warm epoch."""
    rows = images(_EPOCH_BATCH * _EPOCH_STEPS, device)
    for latents in sizes:
        circuit, peer_value = pc_core.hclt(rows, latents), None
        if pyjuice_peer.AVAILABLE and device.type == "cuda":
            step = pyjuice_peer.trainer(circuit.root, rows[:_EPOCH_BATCH])
            peer_value = 1000 * measure_median_time(
                lambda: list(map(step, rows.split(_EPOCH_BATCH))),  # noqa: B023
                2,
            )
        fit = partial(circuit.fit, batch_size=_EPOCH_BATCH, tolerance=-math.inf, progress=False)
        fit(rows[: 4 * _EPOCH_BATCH], epochs=1)  # loads the kernels
        own_value = 1000 * time_call(partial(fit, rows, epochs=_EPOCHS))[0] / _EPOCHS
        yield Figure(f"HCLT, {latents} latents, an epoch of EM", own_value, peer_value, "ms")


def memory(device: torch.device, sizes: list[int]) -> Iterator[Figure]:
    """Each is measured in a fresh process, so that none reuses what another freed."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for structure in _STRUCTURES:
            for latents in sizes:
                measure = partial(_training_megabytes, device, structure, latents)
                own_value = pool.apply(measure, [False])
                peer_value = pool.apply(measure, [True]) if peer.AVAILABLE else None
                name = f"{structure}, {latents} latents, memory for EM"
                yield Figure(name, own_value, peer_value, "MB", "the ratio is ours / theirs")


def _training_megabytes(
    device: torch.device, structure: str, latents: int, uses_peer: bool
) -> float:
    """Return the parameters' memory, and the most that two steps take beyond it."""
    rows = images(_ROWS * _STEPS, device)
    circuit = _build(structure, latents, rows)
    weights = sum(parameter.nbytes for parameter in circuit.parameters()) / 1e6
    if not uses_peer:
        return weights + measure_peak_megabytes(
            lambda: _fit(circuit, rows[: 2 * _ROWS], "em"), device
        )
    step = peer.trainer(peer.compiled(circuit.root, peer.PROBABILITIES, device), "em")
    batches = rows[: 2 * _ROWS].long().split(_ROWS)
    return weights + measure_peak_megabytes(lambda: list(map(step, batches)), device)


def hand_built(variables: int = 200, width: int = 10) -> Node:
    """Return a DAG of about 4.5 * variables * width scalar nodes: products of neighbours, mixed."""
    random = np.random.default_rng(0)

    def mixtures(parts: list[Node], count: int) -> list[Node]:
        picks = (random.choice(len(parts), 3, replace=False) for _ in range(count))
        return [Sum([parts[i] for i in pick], random.dirichlet(np.ones(3))) for pick in picks]

    def region(first: int, last: int) -> list[Node]:
        if last - first == 1:
            return mixtures([Bernoulli(first, p) for p in random.uniform(0.1, 0.9, width)], width)
        left, right = region(first, (first + last) // 2), region((first + last) // 2, last)
        products = [
            Product([a, right[(i + s) % width]]) for i, a in enumerate(left) for s in (0, 1)
        ]
        return mixtures(list(products), width)

    return Sum(region(0, variables))


def others(device: torch.device) -> Iterator[Figure]:
    rows = images(_ROWS * _STEPS, device)
    for structure in _STRUCTURES:
        circuit = _build(structure, 32, rows)
        name = f"{structure}, 32 latents"
        yield from _likelihoods(circuit, {f"{name}, likelihood of one row": rows[:1]})
        peer_value = None
        if peer.AVAILABLE:
            twin = peer.compiled(circuit.root, peer.PROBABILITIES, device)
            peer_value = _milliseconds(partial(peer.sample, twin, _SAMPLES))
        own_value = _milliseconds(partial(circuit.sample, _SAMPLES))
        yield Figure(f"{name}, {_SAMPLES} samples", own_value, peer_value, "ms")
        # cirkit keeps a whole row for every unit and sample, so it is not asked for so many.
        yield Figure(
            f"{name}, 256 samples", _milliseconds(partial(circuit.sample, 256)), None, "ms"
        )
    yield from _scalar_nodes(device)
    yield _structure_learning(device)


def _scalar_nodes(device: torch.device) -> Iterator[Figure]:
    root = hand_built(225)
    name = f"{len(in_order(root)):,} hand-built nodes"
    peer_value = None
    if peer.AVAILABLE:
        peer_value = _milliseconds(lambda: peer.compiled(root, peer.PROBABILITIES, device))
    own_value = _milliseconds(lambda: Circuit(root).to(device))
    yield Figure(f"{name}, compiling", own_value, peer_value, "ms")
    circuit = Circuit(root).to(device)
    rows = circuit.sample(_ROWS, seed=0)
    cases = {f"{name}, likelihood": rows, f"{name}, likelihood of one row": rows[:1]}
    yield from _likelihoods(circuit, cases)


def _structure_learning(device: torch.device) -> Figure:
    """Ours also builds and fits the circuit; theirs is the tree alone."""
    random = torch.Generator().manual_seed(0)
    flips = torch.rand(2461, 1556, generator=random) < 0.1
    sources = torch.rand(2461, 40, generator=random) < 0.2
    rows = (sources[:, torch.randint(40, (1556,), generator=random)] ^ flips).to(device)
    peer_value = 1000 * time_call(lambda: peer.learn_tree(rows, 8))[0] if peer.AVAILABLE else None
    own_value = _milliseconds(lambda: pc_core.chow_liu(rows))
    return Figure("Chow-Liu tree, 1,556 columns and 2,461 rows", own_value, peer_value, "ms")

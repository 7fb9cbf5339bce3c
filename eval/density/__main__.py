"""Prints the figures in docs/density.md, as Markdown."""

import argparse
import functools
import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

from eval.density import binary, curves, learners, pictures
from eval.tables import format_header, format_row
from pc_core.devices import choose_device

# The benchmark, and its latents and epochs.
_PICTURES = {"mnist": (pictures.mnist, 128, 8), "cifar10": (pictures.cifar10, 128, 8)}


def _each_set[T](
    run: Callable[..., T], names: list[str], folder: Path, device: torch.device
) -> Iterator[T]:
    # These circuits are too small to keep several threads busy, so each set gets one.
    workers = min(len(names), torch.get_num_threads() if device.type == "cpu" else 1)
    with multiprocessing.get_context("spawn").Pool(workers, torch.set_num_threads, [1]) as pool:
        yield from pool.imap(functools.partial(run, folder=folder, device=device), names)
        pool.close()
        pool.join()


def _binary(names: list[str], folder: Path, device: torch.device) -> None:
    _head("Set", "One tree", "Mixture", "Published best", "Latents", "Smoothing", "Trees")
    scores = []
    for result in _each_set(binary.run, names, folder, device):
        scores.append([result.tree, result.mixture, binary.PUBLISHED[result.name]])
        _row(result.name, *_nats(scores[-1]), result.latents, result.smoothing, result.trees)
    _row("mean", *_nats(np.mean(scores, 0)), "", "", "")


def _learners(names: list[str], folder: Path, device: torch.device) -> None:
    _head("Set", *learners.NAMES)
    scores = []
    for name, own in zip(names, _each_set(learners.fits, names, folder, device), strict=True):
        scores.append(own)
        _row(name, *_nats(own))
    _row("mean", *_nats(np.mean(scores, 0)))


def _speed(names: list[str], folder: Path) -> None:
    print(f"\nKL of two Chow-Liu chains of 500 variables: {learners.kl_seconds():.2f} s")
    _head("LearnSPN", "Learning", "Test likelihoods", "Test fit")
    for name in names:
        for label, learning, scoring, fit in learners.against_spflow(name, folder):
            learnt = "" if learning is None else f"{learning:.3g} s"
            _row(f"{name}, {label}", learnt, f"{1000 * scoring:,.2f} ms", f"{fit:.2f}")


def _flows(device: torch.device, plot: Path | None) -> None:
    _head("Density", "Gaussian leaves", "Flow leaves", "Gain")
    results = []
    for name in curves.SETS:
        results.append(result := curves.run(name, device))
        _row(name, *_nats(result.scores), f"{result.gain:.2f} ± {result.error:.2f}")
    if plot is not None:
        curves.plot(results, plot)


def _nats(scores: Iterable[float]) -> list[str]:
    return [f"{score:.2f}" for score in scores]


def _head(*names: str) -> None:
    print("\n" + format_header(names))


def _row(*cells: object) -> None:
    print(format_row(cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m eval.density", description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder; docs/density.md gives its layout")
    parts = ["binary", "learners", "speed", "flows", *_PICTURES]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--sets", nargs="+", choices=binary.PUBLISHED, metavar="BINARY_SET")
    parser.add_argument("--plot", type=Path, help="where to draw the flows' samples")
    parser.add_argument("--latents", type=int, help="for the images")
    parser.add_argument("--epochs", type=int, help="for the images")
    parser.add_argument("--device", help="by default CUDA if there is one")
    arguments = parser.parse_args()
    only, folder, sets = arguments.only, arguments.data, arguments.sets
    if folder is None and {*parts[:3]} & {*only}:
        parser.error("the binary sets need --data; or give --only flows mnist cifar10")
    try:
        device = choose_device(arguments.device)
        print(f"torch {torch.__version__}, {device}, {torch.get_num_threads()} threads")
        if "binary" in only:
            _binary(sets or [*binary.PUBLISHED], folder, device)
        if "learners" in only:
            _learners(sets or learners.SETS, folder, device)
        if "speed" in only:
            _speed(sets or learners.TIMED_SETS, folder)
        if "flows" in only:
            _flows(device, arguments.plot)
        if chosen := [_PICTURES[name] for name in _PICTURES if name in only]:
            _head("Bits a dimension", "Validation", "Test", "Epochs", "Training")
        for run, latents, epochs in chosen:
            sizes = arguments.latents or latents, arguments.epochs or epochs
            for name, valid, test, done, seconds in run(folder, device, *sizes):
                _row(name, f"{valid:.3f}", f"{test:.3f}", done, f"{seconds:.0f} s")
    except (OSError, ValueError, ModuleNotFoundError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()

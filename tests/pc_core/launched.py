"""What the processes of test_processes.py run: `python -m tests.pc_core.launched FOLDER DEVICE`."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch

import pc_core
from pc_core import processes
from pc_core.circuits.engine import Engine
from pc_core.devices import choose_device
from pc_core.launch import place
from tests.hmms import random_hmm


def table(seed=0, gaps=0.1):
    random = np.random.default_rng(seed)
    group = random.integers(0, 3, 140)
    rows = np.stack([group, random.normal(2 * group), random.random(140) < group / 2], 1)
    return np.where(random.random(rows.shape) < gaps, np.nan, rows)


def _circuit(device, seed, **options):
    """97 rows in batches of 32 leave one row for the last, and so none for the second process."""
    circuit = pc_core.hclt(table(), latents=3, seed=seed).to(device, torch.float64)
    return circuit, circuit.fit(table()[:97], table()[97:], epochs=3, **options)


def _covariances(device, seed, **options):
    rows = np.random.default_rng(0).normal(size=(60, 4)).cumsum(1)
    circuit = pc_core.mixture(rows, latents=2, covariance="full", seed=seed)
    return circuit, circuit.to(device, torch.float64).fit(rows, epochs=3, **options)


def _squared(device, seed, **options):
    rows = table(gaps=0)[:, [0, 2]]
    model = pc_core.Squared(pc_core.mixture(rows, latents=2, seed=seed).to(device, torch.float64))
    return model, model.fit(rows, rows[:1], epochs=2, batch_size=45, **options)


def _hmm(device, seed, **options):
    tokens = random_hmm(7, 3, 9).sample(80, 12, seed=0).tolist()
    ragged = [row[: 1 + index % 12] for index, row in enumerate(tokens)]
    hmm = random_hmm(seed, 4, 9).to(device)
    return hmm, hmm.fit(ragged[:65], ragged[65:], epochs=3, batch_size=16, **options)


FITS = {
    "stepwise": lambda *start, **options: _circuit(*start, batch_size=32, **options),
    "full batch": lambda *start, **options: _circuit(*start, batch_size=None, **options),
    "adam": lambda *start, **options: _circuit(*start, batch_size=32, method="adam", **options),
    "covariances": _covariances,
    "squared": _squared,
    "hmm": _hmm,
}


def numbers(model, history):
    hmm = isinstance(model, pc_core.HMM)
    parameters = (model.initial, model.transition, model.emission) if hmm else model.parameters()
    return [*history, *torch.cat([p.detach().flatten() for p in parameters]).tolist()]


def own_fit(rank, **options):
    circuit = pc_core.mixture(table(), latents=2)
    return numbers(circuit, circuit.fit(table(seed=rank), epochs=2, **options))


def _error_of(work):
    try:
        work()
    except (ValueError, MemoryError) as error:
        return str(error)


def _fail_in_the_second():
    with processes.together() as job:
        job.sum(number=1)
        if not job.first:
            raise MemoryError("no room")
        job.sum([torch.ones(3)])


def main(folder, device):
    rank, found = place().rank, {}
    # Each process starts from other parameters, as it would without a seed.
    for name, fit in FITS.items():
        found[name] = numbers(*fit(choose_device(device), rank, distributed=True))
    found["own"] = own_fit(rank)
    found["first only"] = own_fit(0) if rank == 0 else None
    found["other rows"] = _error_of(lambda: own_fit(rank, distributed=True))
    found["other options"] = _error_of(lambda: own_fit(0, distributed=True, smoothing=rank))
    found["other size"] = _error_of(lambda: random_hmm(0, 2 + rank, 2).fit([0], distributed=True))
    found["failure"] = _error_of(_fail_in_the_second)
    found["left a group"] = torch.distributed.is_initialized()

    run, rows = Engine.run, []
    Engine.run = lambda self, batch, *a, **k: rows.append(len(batch)) or run(self, batch, *a, **k)
    torch.distributed.init_process_group("gloo")
    found["in a group"] = own_fit(0, distributed=True)
    found["most rows"] = max(rows)
    torch.distributed.barrier()

    processes._TO_MEET = timedelta(seconds=1)
    found["stood up"] = _error_of(lambda: own_fit(0, distributed=True)) if rank == 0 else None
    torch.distributed.destroy_process_group()
    (Path(folder) / f"{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])

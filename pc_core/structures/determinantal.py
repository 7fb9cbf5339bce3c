"""Mixtures of determinantal point processes."""

from typing import Any

import numpy as np

from pc_core.circuits.circuit import Circuit
from pc_core.circuits.folding import check_parameters
from pc_core.circuits.nodes import Determinantal, Sum
from pc_core.circuits.rewriting import product_of
from pc_core.circuits.statistics import frequencies
from pc_core.random import numpy_generator
from pc_core.structures.builder import circuit_for, require_positive
from pc_core.structures.columns import describe

_NOISE = 0.3


def dpp_mixture(
    train: Any,
    latents: int = 4,
    *,
    block: int | None = None,
    symmetric: bool = False,
    seed: int | None = 0,
) -> Circuit:
    """Return an unfitted mixture of determinantal point processes over binary columns.

    Args:
        block: make each component a product of processes over so many neighbouring columns.
        symmetric: keep the kernels symmetric, so that within one the columns only repel.
    """
    data = describe(train, 2)
    assert data.values is not None
    count = len(data.categories)
    block = count if block is None else block
    require_positive(latents=latents, block=block)
    check_parameters(2 * latents * count * min(block, count))
    absent, present = frequencies(data.values, data.categories).cpu().numpy().T
    random, leaves = numpy_generator(seed), []
    for start in range(0, count, block):
        columns = tuple(range(start, min(start + block, count)))
        size = len(columns)
        # Near the independent model: L is diagonal, and holds each column's odds.
        scale = np.sqrt(present / absent)[columns, None] * random.lognormal(
            0, _NOISE, (latents, size, 1)
        )
        factor, skew = random.normal(0, _NOISE / size**0.5, (2, latents, size, size))
        arrays = {"factor": scale * (np.eye(size) + factor), "skew": scale * skew * scale.mT}
        arrays["skew"] *= not symmetric
        leaves.append(Determinantal.restored(latents, (), columns, arrays))
    return circuit_for(Sum([product_of(leaves)]), data)

"""Mixtures of circuits that were learnt apart."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from pc_core.algebra.operations import require
from pc_core.algebra.restriction import restricted
from pc_core.arrays import get_column_names
from pc_core.circuits.circuit import Circuit
from pc_core.circuits.evidence import UNUSED
from pc_core.circuits.nodes import Node, Sum
from pc_core.circuits.rewriting import circuit_like
from pc_core.random import make_generator
from pc_core.structures.builder import require_positive
from pc_core.structures.column_types import preserve_column_types
from pc_core.structures.columns import placed

_WEIGHT_STEPS, _SHARE = 100, 0.8
# A member whose total is further than this from 1, in nats, is normalised node by node.
_SAFE_TOTAL = 30


@torch.no_grad()
def ensemble(circuits: Iterable[Circuit], valid: Any = None) -> Circuit:
    """Return a mixture of the distributions: with equal weights, or those that fit `valid` best."""
    members = list(circuits) if isinstance(circuits, Iterable) else []
    require("an ensemble", members, "decomposable", "smooth")
    used = [(member.categories != UNUSED).nonzero()[:, 0].tolist() for member in members]
    if not members or any(own != used[0] for own in used):
        raise ValueError("an ensemble needs one or more circuits over the same variables")
    weights = torch.full((len(members),), 1 / len(members), dtype=torch.float64)
    if valid is not None:
        logs = torch.stack([member.log_prob(valid).cpu().double() for member in members], 1)
        logs = logs[logs.isfinite().any(1)]
        for _ in range(_WEIGHT_STEPS):
            weights = ((logs + weights.log()).softmax(1).sum(0) + 1) / (len(logs) + len(members))
    roots: list[Node] = []
    for i, member in enumerate(members):
        if abs(member.log_partition) < _SAFE_TOTAL:
            roots.append(member.root)
            weights[i] *= torch.e**-member.log_partition
        else:
            roots.append(restricted(member, used[0], None, "an ensemble"))
    return circuit_like(Sum(roots, weights), *members)


def bagging(
    learn: Callable[[Tensor], Circuit],
    train: Any,
    members: int = 10,
    *,
    valid: Any = None,
    seed: int | None = 0,
) -> Circuit:
    """Return an `ensemble` of the fitted circuits that `learn` makes of 80% of the rows each.

    No row is drawn twice, since a test of independence takes repeats for evidence.
    """
    require_positive(members=members)
    rows = placed(train)
    if rows.ndim < 2 or not len(rows):
        raise ValueError(f"the data must have shape [N, D] and not be empty; it is {[*rows.shape]}")
    generator = make_generator(seed, torch.device("cpu"))
    circuits, size = [], math.ceil(_SHARE * len(rows))
    for _ in range(members):
        sample = rows[torch.randperm(len(rows), generator=generator)[:size]]
        circuit = learn(preserve_column_types(sample, rows))
        if isinstance(circuit, Circuit) and circuit.column_names is None:
            circuit.column_names = get_column_names(train)
        circuits.append(circuit)
    return ensemble(circuits, valid)

"""The order in which a pass computes nodes, and where it keeps them.

Layers are cut into steps that fit the processor's cache, and run depth first. A step's inputs are
then still in the cache, and few nodes are alive at once.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch

from pc_core.circuits.layers import Children, Folds, InnerLayer, Layer, OuterLayer, ProductLayer


class Input(NamedTuple):
    """`count` children of each of a step's nodes.

    Attributes:
        leaf: the number of their layer if they are leaves, which are never stored.
        at: their folds there, or else their slots among the nodes of their `width`.
        step: the step that made exactly these nodes, if nothing else reads them.
    """

    leaf: int | None
    width: int
    count: int  # type: ignore[assignment]
    at: Folds
    step: int | None


class Step(NamedTuple):
    layer: InnerLayer
    folds: slice
    slots: slice
    inputs: list[Input]


class Plan(NamedTuple):
    """The steps, the slots that they need for each width, and whether a node has two parents."""

    steps: list[Step]
    slots: dict[int, int]
    shared: bool

    @property
    def entries(self) -> int:
        """The numbers stored for each row."""
        return sum(width * slots for width, slots in self.slots.items())


def make_plan(layers: list[Layer], units: int, reuse: bool, device: torch.device) -> Plan:
    """Plan steps that read about `units` units; with `reuse`, a slot is freed once last read."""
    pieces = _depth_first(layers, units)
    total = layers[-1].first + 1
    last_read, reads = np.zeros(total, int), np.zeros(total, int)
    for time, (layer, folds) in enumerate(pieces):
        for part in _stored(layer):
            last_read[part.nodes[folds]] = time
            np.add.at(reads, part.nodes[folds], 1)
    slot_of = np.zeros(total, int)
    taken: dict[int, bytearray] = defaultdict(bytearray)
    steps = []
    made_by: dict[bytes, int] = {}
    for time, (layer, folds) in enumerate(pieces):
        slots = _claim(taken[layer.width], folds.stop - folds.start)
        slot_of[layer.first :][folds] = np.arange(slots.start, slots.stop)
        inputs = []
        for part in layer.inputs:
            size = _columns_at_once(layer, part, units)
            for start in range(0, part.nodes.shape[1], size):
                nodes = part.nodes[folds, start : start + size]
                places, step = nodes, None
                if part.leaf is None:
                    places = slot_of[nodes]
                    step = made_by.get(nodes.tobytes()) if reads[nodes].max() == 1 else None
                at = _index(places, device)
                inputs.append(Input(part.leaf, part.width, nodes.shape[1], at, step))
        made_by[(layer.first + np.arange(folds.start, folds.stop)).tobytes()] = time
        steps.append(Step(layer, folds, slots, inputs))
        for part in _stored(layer) if reuse else ():
            nodes = part.nodes[folds]
            finished = nodes[last_read[nodes] == time]
            for slot in slot_of[finished].tolist():
                taken[part.width][slot] = 0
    return Plan(steps, {width: len(used) for width, used in taken.items()}, bool(reads.max() > 1))


def _stored(layer: InnerLayer) -> list[Children]:
    return [part for part in layer.inputs if part.leaf is None]


def _columns_at_once(layer: InnerLayer, part: Children, units: int) -> int:
    if isinstance(layer, OuterLayer):
        return 1
    if isinstance(layer, ProductLayer):
        return max(1, units // layer.width) if layer.in_logs else 1
    return part.nodes.shape[1]


def _depth_first(layers: list[Layer], units: int) -> list[tuple[InnerLayer, slice]]:
    pieces: list[tuple[InnerLayer, slice]] = []
    piece_of = np.zeros(layers[-1].first + 1, int)
    for layer in layers:
        if isinstance(layer, InnerLayer):
            read = sum(part.width * _columns_at_once(layer, part, 2**62) for part in layer.inputs)
            if isinstance(layer, ProductLayer):
                read = layer.width * (sum(p.nodes.shape[1] for p in layer.inputs) * layer.in_logs)
            size = max(1, units // max(layer.width, read))
            for start in range(0, layer.folds, size):
                folds = slice(start, min(start + size, layer.folds))
                piece_of[layer.first :][folds] = len(pieces)
                pieces.append((layer, folds))

    def needed(piece: int) -> list[int]:
        layer, folds = pieces[piece]
        found = {i for p in _stored(layer) for i in piece_of[p.nodes[folds]].ravel().tolist()}
        return sorted(found, reverse=True)

    order, done = [], set()
    stack = [(len(pieces) - 1, needed(len(pieces) - 1))]
    while stack:
        piece, waiting = stack[-1]
        if not waiting:
            order.append(pieces[piece])
            stack.pop()
        elif (child := waiting.pop()) not in done:
            done.add(child)
            stack.append((child, needed(child)))
    return order


def _claim(taken: bytearray, count: int) -> slice:
    """Take the first run of `count` free slots."""
    start = taken.find(bytes(count))
    if start < 0:
        start = len(taken.rstrip(b"\0"))
    taken[start : start + count] = b"\1" * count
    return slice(start, start + count)


def _index(places: np.ndarray, device: torch.device) -> Folds:
    """Return a slice where the places are evenly spaced, since a view costs nothing to read."""
    flat = places.ravel()
    stride = int(flat[1] - flat[0]) if len(flat) > 1 else 1
    if stride > 0 and (np.diff(flat) == stride).all():
        return slice(int(flat[0]), int(flat[-1]) + 1, stride)
    return torch.tensor(flat, device=device)

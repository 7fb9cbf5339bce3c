"""Runs passes over any number of rows, each in the cheapest arithmetic that is exact for it."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from pc_core.circuits.evidence import Batch
from pc_core.circuits.layers import Counts, Layer, SumLayer, plus
from pc_core.circuits.leaves import LeafLayer
from pc_core.circuits.passes import Logs, MaxProduct, OnLeaves, Pass, Plain, Scaled
from pc_core.circuits.schedule import Plan, make_plan
from pc_core.circuits.stacks import Stacks, stacked_sums
from pc_core.graphs import Graphs, has_graphs

# The numbers in one step: about what a core's cache holds, and far more on a GPU.
_STEP_ENTRIES = {True: 2**18, False: 2**26}
# The numbers stored by one pass: what is aimed for, and the most allowed to reach `_LEAST_ROWS`.
_PASS_ENTRIES = {True: 2**22, False: 2**29}
_MOST_PASS_ENTRIES = {True: 2**26, False: 2**31}
# Fewer rows than this do not repay reading the weights.
_LEAST_ROWS = 256
# How far above underflow a sum must stay for what its inputs lost to be below rounding.
_MARGIN = 1e10
# Steps that store more numbers than this, on average, keep a GPU busy without a graph.
_GRAPH_STEP_ENTRIES = 2**22


class Descent(NamedTuple):
    """What to do on the way down; see `Pass.down`.

    Attributes:
        on_leaves: is given a pass and its rows' numbers, and returns what to do at its leaves.
        weights: each row's flow at the root: [N], or one number for all.
        graphs: for a descent that is repeated, does the same for any rows, and never waits.
    """

    on_leaves: Callable[[Pass, Tensor], OnLeaves]
    weights: Tensor | float = 1.0
    counts: Mapping[Layer, Counts] | None = None
    choose: Callable[[Tensor], Tensor] | None = None
    graphs: Graphs | None = None


class Workspace:
    """Memory that is reused between passes: faulting in fresh pages costs as much as the work."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    def __call__(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size, key = math.prod(shape), (name, dtype)
        if key not in self._buffers or len(self._buffers[key]) < size:
            self._buffers[key] = torch.empty(size, dtype=dtype, device=self.device)
        return self._buffers[key][:size].view(shape)


class Engine:
    """Evaluates layers that lie on one device.

    Attributes:
        largest: the largest factor that any parameter applies.
        versions: those of the parameters at the last `refresh`.
        stacks: layers that hold all the parameters; on a GPU they are few.
    """

    def __init__(self, layers: list[Layer], device: torch.device, dtype: torch.dtype) -> None:
        self.layers, self.device, self.dtype = layers, device, dtype
        self.signed = any(layer.signed for layer in layers)
        self.largest = 1.0
        self.versions: list[tuple[int, int]] = []
        self._plans: dict[tuple[int, bool], Plan] = {}
        self._sum_width = max((x.width for x in layers if isinstance(x, SumLayer)), default=1)
        self._scratch = max(x.scratch for x in layers if isinstance(x, LeafLayer))
        self._arithmetics: list[tuple[type[Pass], torch.dtype]] = []
        self._capturable = has_graphs(device) and all(layer.capturable for layer in layers)
        self.restack()

    def restack(self) -> Stacks:
        """Group the layers anew, since some may have been frozen."""
        on_gpu = has_graphs(self.device)
        self.stacks = stacked_sums(self.layers) if on_gpu else {x: [x] for x in self.layers}
        self._graphs, self._places = Graphs(), [p.data_ptr() for p in self.parameters()]
        return self.stacks

    def has_moved(self) -> bool:
        """Whether a parameter lies elsewhere than when the layers were stacked."""
        return self._places != [parameter.data_ptr() for parameter in self.parameters()]

    def parameters(self) -> list[Tensor]:
        # `Module.parameters` takes longer than a small query.
        return [p for layer in self.layers for p in layer._parameters.values() if p is not None]

    def present_versions(self) -> list[tuple[int, int]]:
        return [(parameter._version, parameter.data_ptr()) for parameter in self.parameters()]

    @torch.no_grad()
    def refresh(self) -> None:
        """Follow a change to the parameters."""
        factors = [layer.refresh() for layer in self.stacks]
        if not all(map(math.isfinite, factors)):
            raise ValueError("the circuit has a weight that is not finite")
        self.largest, self.versions = max(1.0, *factors), self.present_versions()
        self._arithmetics = [*self._quick_arithmetics(), (Logs, torch.float64)]

    def _quick_arithmetics(self) -> list[tuple[type[Pass], torch.dtype]]:
        if any(layer.width > 1 for layer in self.layers):
            return [(Scaled, dtype) for dtype in dict.fromkeys([self.dtype, torch.float64])]
        # A scalar is all scale, so there is nothing to gain from scaling it.
        return [(Plain, torch.float64)] if Plain.suits(self.layers) else []

    @torch.no_grad()
    def run(
        self,
        batch: Batch,
        descent: Descent | None = None,
        workspace: Workspace | None = None,
        maximise: bool = False,
        precise: bool = False,
    ) -> Tensor:
        """Return the root's logarithm [N] in double precision, complex if it may be negative.

        Rows of value zero are left out of the descent.
        """
        workspace = workspace or Workspace(self.device)
        dtype = torch.complex128 if self.signed else torch.float64
        logs = torch.empty(len(batch), dtype=dtype, device=self.device)
        waiting = torch.arange(len(batch), device=self.device)
        arithmetics = [(MaxProduct, torch.float64)] if maximise else self._arithmetics
        for arithmetic, dtype in arithmetics[-2:] if precise else arithmetics:
            if not len(waiting):
                break
            size = self._rows_at_once(len(waiting), arithmetic, descent is not None)
            waiting = torch.cat(
                [
                    self._attempt(arithmetic, dtype, batch, rows, descent, workspace, logs)
                    for rows in _pieces(waiting, size)
                ]
            )
        return logs if batch.log_factor is None else plus(logs, batch.log_factor)

    def _attempt(
        self,
        arithmetic: type[Pass],
        dtype: torch.dtype,
        batch: Batch,
        rows: Tensor,
        descent: Descent | None,
        workspace: Workspace,
        logs: Tensor,
    ) -> Tensor:
        """Settle the rows that `arithmetic` can, and return the others."""
        units = self._units(len(rows), arithmetic)
        plan = self._plan(units, reuse=descent is None)
        own = batch if len(rows) == len(batch) else batch[rows]
        floor = torch.finfo(dtype).tiny * _MARGIN * math.prod([self.largest] * 4)

        def up(values: Tensor) -> tuple[Pass, Tensor]:
            done = arithmetic(
                self.layers, plan, Batch(values), dtype, Workspace(self.device), floor
            )
            return done, done.up()

        graphs, graph = self._graphs if descent is None else descent.graphs, None
        if not (self._capturable and own.is_plain and _is_launch_bound(plan, len(rows))):
            graphs = None
        with graphs.lock if graphs else nullcontext():
            key = arithmetic, dtype, math.frexp(floor)[1]
            if graphs and (graph := graphs.find(key, up, own.values)):
                done, found = graph(own.values)
            else:
                done = arithmetic(self.layers, plan, own, dtype, workspace, floor)
                found = done.up()
            logs[rows] = found.to(logs.dtype)
            good = found.real.isfinite()
            if checked := isinstance(done, Scaled | Plain):
                good &= done.sound
        all_good = bool(good.all())
        doubtful = rows[~good] if checked and not all_good else rows[:0]
        if descent is None:
            return doubtful
        if not all_good:
            # Their NaNs would spread to the other rows' counts.
            if good.any():
                again = self._attempt(
                    arithmetic, dtype, batch, rows[good], descent, workspace, logs
                )
                return torch.cat([doubtful, again]).sort().values
            return doubtful
        weights = descent.weights
        weights = (
            weights[rows] if isinstance(weights, Tensor) else found.real.new_full((1,), weights)
        )
        on_leaves, way_down = descent.on_leaves(done, rows), self._plan(units, reuse=True)

        def down(weights: Tensor) -> None:
            done.down(way_down, weights, on_leaves, descent.counts, descent.choose)

        replay = graphs.find(done, down, weights, now=True) if graph and graphs else None
        (replay or down)(weights)
        return doubtful

    def _units(self, rows: int, arithmetic: type[Pass]) -> int:
        """Return the units in a step, as a power of two so that few plans are ever made."""
        cost = rows * (1 if arithmetic is Scaled else self._sum_width)
        return max(1, _STEP_ENTRIES[self.device.type == "cpu"] >> round(math.log2(cost)))

    def _rows_at_once(self, rows: int, arithmetic: type[Pass], keep: bool) -> int:
        on_cpu = self.device.type == "cpu"
        plan = self._plan(self._units(min(rows, _LEAST_ROWS), arithmetic), reuse=not keep)
        entries = plan.entries + sum(layer.folds for layer in self.layers if layer.first == 0)
        entries += self._scratch
        if arithmetic is not Scaled:
            sums = (layer for layer in self.layers if isinstance(layer, SumLayer))
            entries += 4 * max((layer.weights[0].numel() for layer in sums), default=0)
        size = max(_PASS_ENTRIES[on_cpu] // entries, _LEAST_ROWS)
        size = max(1, min(size, _MOST_PASS_ENTRIES[on_cpu] // entries))
        return 1 << (size.bit_length() - 1)

    def _plan(self, units: int, reuse: bool) -> Plan:
        if (units, reuse) not in self._plans:
            with torch.inference_mode(False):
                self._plans[units, reuse] = make_plan(self.layers, units, reuse, self.device)
        return self._plans[units, reuse]


def _is_launch_bound(plan: Plan, rows: int) -> bool:
    entries = rows * sum(
        step.layer.width * (step.folds.stop - step.folds.start) for step in plan.steps
    )
    return entries < len(plan.steps) * _GRAPH_STEP_ENTRIES and rows * plan.entries <= 2**28


def _pieces(rows: Tensor, size: int) -> tuple[Tensor, ...]:
    """A few rows left over join the last piece, since any pass reads all the weights."""
    return rows.tensor_split(list(range(size, len(rows) - size // 8, size)))

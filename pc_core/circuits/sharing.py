"""What fitting a circuit needs when several processes share each batch."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from pc_core.circuits.adam import Objective
from pc_core.circuits.engine import Engine
from pc_core.circuits.evidence import Batch
from pc_core.circuits.folding import links_of
from pc_core.circuits.gradients import Gradients
from pc_core.processes import Processes


def start_alike(
    processes: Processes, engine: Engine, data: Batch, held_out: Batch | None, options: Any
) -> None:
    """Check that all processes fit one circuit to one table, from the first one's parameters."""
    layers = engine.layers
    processes.require_same(
        circuit=[
            [(x.node_type.kind, links_of(x, layers).tolist(), x.signed) for x in layers],
            [(p.shape, p.dtype, p.device.type, p.requires_grad) for p in engine.parameters()],
        ],
        training_rows=data.values,
        validation_rows=None if held_out is None else held_out.values,
        options=dataclasses.replace(options, progress=False, seed=None),
    )
    processes.copy_first(engine.parameters())
    engine.refresh()


class SharedObjective(Objective):
    """An objective of which each process computes some rows, and all get the whole."""

    def __init__(self, whole: Objective, processes: Processes) -> None:
        super().__init__(whole.engine, whole.columns)
        self._whole, self._processes = whole, processes

    def log_probs(self, batch: Batch) -> Tensor:
        logs, own = self._no_logs(batch), self._processes.share(batch)
        if len(own):
            self._processes.share(logs).copy_(self._whole.log_probs(own))
        self._processes.sum([logs])
        return logs

    def differentiate(self, batch: Batch, gradients: Gradients) -> Tensor:
        logs, own = self._no_logs(batch), self._processes.share(batch)
        if len(own):
            self._processes.share(logs).copy_(self._whole.differentiate(own, gradients))
        sums = [tensor for layer in gradients.stacked.values() for tensor in layer.values()]
        self._processes.sum([logs, *(tensor.mul_(len(own) / len(batch)) for tensor in sums)])
        return logs

    def _no_logs(self, batch: Batch) -> Tensor:
        return torch.zeros(len(batch), dtype=torch.float64, device=self.engine.device)

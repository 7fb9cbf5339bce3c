"""cirkit, given the same nodes and parameters as our circuit, and folded and optimised."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pc_core import Node, Product, Table
from pc_core.circuits.nodes import in_order

AVAILABLE = find_spec("cirkit") is not None

# How parameters are stored. Each is the fastest for some query, and cirkit's default is "softmax".
PROBABILITIES, LOGITS, SOFTMAX = "probabilities", "logits", "softmax"


def compiled(root: Node, stored: str, device: torch.device) -> Any:
    from cirkit.backend.torch import semiring, utils
    from cirkit.pipeline import PipelineContext
    from cirkit.symbolic import layers
    from cirkit.symbolic.circuit import Circuit
    from cirkit.utils.scope import Scope

    # Version 0.3.1 clamps every logarithm at -708, far above an image's log-likelihood.
    semiring.LOG_CLAMP_MIN = utils.LOG_CLAMP_MIN = -1e30
    made: dict[Node, Any] = {}
    inputs = {}
    for node in in_order(root):
        children = [made[child] for child in node.children]
        if isinstance(node, Table):
            values = node.arrays["values"]
            table = _parameter(values, log=stored != PROBABILITIES, softmax=stored == SOFTMAX)
            named = {"logits" if stored == LOGITS else "probs": table}
            scope = Scope(node.variables)
            layer = layers.CategoricalLayer(
                scope, node.width, num_categories=values.shape[1], **named
            )
        elif not isinstance(node, Product):
            weight = _parameter(node.arrays["weights"], stored == SOFTMAX, stored == SOFTMAX)
            layer = layers.SumLayer(node.children[0].width, node.width, len(children), weight)
        elif len(children) > 1:
            layer = layers.HadamardLayer(node.width, len(children))
        else:
            made[node] = children[0]
            continue
        made[node], inputs[layer] = layer, children
    symbolic = Circuit(list(inputs), inputs, [made[root]])
    context = PipelineContext(backend="torch", semiring="lse-sum", fold=True, optimize=True)
    return context.compile(symbolic).to(device)


def _parameter(values: np.ndarray, log: bool, softmax: bool) -> Any:
    from cirkit.symbolic.initializers import ConstantTensorInitializer
    from cirkit.symbolic.parameters import Parameter, SoftmaxParameter, TensorParameter

    start = ConstantTensorInitializer(np.log(values) if log else values.copy())
    tensor = TensorParameter(*values.shape, initializer=start)
    if softmax:
        return Parameter.from_unary(SoftmaxParameter(values.shape), tensor)
    return Parameter.from_input(tensor)


@torch.no_grad()
def log_prob(circuit: Any, rows: Tensor, missing: Tensor | None = None) -> Tensor:
    from cirkit.backend.torch.queries import IntegrateQuery

    logs: Tensor = (
        circuit(rows) if missing is None else IntegrateQuery(circuit)(rows, integrate_vars=missing)
    )
    return logs.flatten()


@torch.no_grad()
def sample(circuit: Any, count: int) -> object:
    from cirkit.backend.torch.queries import SamplingQuery

    return SamplingQuery(circuit)(count)


def trainer(circuit: Any, method: str) -> Callable[[Tensor], None]:
    """Return one step of training; EM needs `PROBABILITIES`, and Adam `SOFTMAX`."""
    from cirkit.backend.torch.em_optimizer import EM

    optimiser = (
        EM(circuit, lr=0.1, pseudocount=0.01)
        if method == "em"
        else torch.optim.Adam(circuit.parameters(), 0.01, maximize=True, fused=True)
    )

    def step(rows: Tensor) -> None:
        optimiser.zero_grad()
        circuit(rows).sum().backward()
        optimiser.step()

    return step


def learn_tree(rows: Tensor, chunk_size: int) -> object:
    from cirkit.templates.region_graph import ChowLiuTree

    return ChowLiuTree(rows.long(), "categorical", num_categories=2, chunk_size=chunk_size)

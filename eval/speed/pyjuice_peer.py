"""PyJuice, driven the way its own tutorial drives it, with its CUDA graphs."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from pc_core import Node, Sum
from pc_core.circuits.nodes import in_order

AVAILABLE = find_spec("pyjuice") is not None


def trainer(root: Node, batch: Tensor) -> Callable[[Tensor], None]:
    """Return a step of mini-batch EM on a circuit of the same nodes, for batches of that shape."""
    import pyjuice

    twins: dict[Node, Any] = {}
    for node in in_order(root):
        children = [twins[child] for child in node.children]
        size = {"num_node_blocks": 1, "block_size": node.width}
        if isinstance(node, Sum):
            twins[node] = pyjuice.summate(*children, **size)
        elif children:
            twins[node] = pyjuice.multiply(*children)
        else:
            leaf = pyjuice.distributions.Categorical(node.arrays["values"].shape[1])
            twins[node] = pyjuice.inputs(node.variables[0], dist=leaf, **size)
    circuit = pyjuice.compile(twins[root], verbose=False).to(batch.device)
    optimiser = pyjuice.optim.MiniBatchEM(circuit, step_size=0.1, pseudocount=0.1)
    circuit(batch, record_cudagraph=True).mean().backward()

    def step(rows: Tensor) -> None:
        circuit(rows).mean().backward()
        optimiser.step()

    return step

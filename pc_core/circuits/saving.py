"""A circuit's file: groups of nodes of one kind, children first, whatever the folding."""

from typing import Any

import torch
from torch import Tensor

from pc_core.circuits.folding import links_of
from pc_core.circuits.layers import Layer
from pc_core.circuits.leaves import LEAF_LAYERS
from pc_core.circuits.nodes import Node, Outer, Product, Sum

# The arrays of each kind of leaf. The first has a row for each unit; any may have a `log_scale`.
_LEAF_ARRAYS = {
    "table": ["values"],
    "gaussian": ["mean", "log_std"],
    "full_gaussian": ["mean", "scale"],
    "low_rank_gaussian": ["mean", "factor", "log_std"],
    "grid_gaussian": ["mean", "log_gain", "log_std", "mixing"],
    "spline": ["mean", "log_std", "offset", "log_heights", "log_slopes"],
    "polynomial": ["centre", "coefficients", "exponent"],
    "determinantal": ["skew", "factor"],
}
_ARRAYS = {Sum.kind: ["weights"], Product.kind: [], Outer.kind: [], **_LEAF_ARRAYS}


def to_saved(layers: list[Layer]) -> tuple[list[str], dict[str, Tensor]]:
    """Return each group's kind, and its `links` and parameters under "GROUP.NAME"."""
    tensors: dict[str, Tensor] = {}
    for number, layer in enumerate(layers):
        own = {"links": torch.tensor(links_of(layer, layers), dtype=torch.int32), **layer.arrays()}
        tensors |= {f"{number}.{name}": tensor.detach() for name, tensor in own.items()}
    return [layer.node_type.kind for layer in layers], tensors


def from_saved(kinds: list[str], tensors: dict[str, Tensor]) -> Node:
    """Return the root. Nodes go through their constructors, which check them."""
    groups: dict[int, dict[str, Any]] = {}
    for key, tensor in tensors.items():
        number, _, name = key.partition(".")
        groups.setdefault(int(number), {})[name] = tensor.numpy()
    if len(groups) != len(kinds):
        raise ValueError(
            f"it lists {len(kinds)} groups of nodes, and has weights for {len(groups)}"
        )
    nodes: list[Node] = []
    for kind, (_, arrays) in zip(kinds, sorted(groups.items()), strict=True):
        if kind not in _ARRAYS:
            raise ValueError(f"it has nodes of an unknown kind, {kind!r}; upgrade pcsteer")
        if arrays.keys() - {"log_scale"} != {"links", *_ARRAYS[kind]}:
            raise ValueError(f"it lists {kind} nodes where its weights are those of others")
        for i, links in enumerate(arrays.pop("links").tolist()):
            nodes.append(_node(kind, links, nodes, {name: a[i] for name, a in arrays.items()}))
    return nodes[-1]


def _node(kind: str, links: list[int], nodes: list[Node], arrays: dict[str, Any]) -> Node:
    for inner in Sum, Product, Outer:
        if kind == inner.kind:
            checked: Node = inner([nodes[link] for link in links], **arrays)
            return checked
    width = len(arrays[_LEAF_ARRAYS[kind][0]])
    return LEAF_LAYERS[kind].node_type.restored(width, (), tuple(links), arrays)

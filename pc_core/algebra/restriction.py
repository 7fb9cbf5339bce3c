"""The distribution of some of a circuit's variables, given evidence, as nodes."""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from pc_core.algebra.leaves import table
from pc_core.algebra.products import log_total
from pc_core.circuits.circuit import Circuit
from pc_core.circuits.evidence import UNUSED, Batch
from pc_core.circuits.folding import numbered_nodes
from pc_core.circuits.leaves import LeafLayer, TableLayer
from pc_core.circuits.nodes import Node, Sum, Table
from pc_core.circuits.queries import require_possible
from pc_core.circuits.rewriting import bottom_up, product_of, select, sum_of, weights_of


class Scaled(NamedTuple):
    """`node`, or 1 if none of its variables is kept, times exp(`logs`), which are complex."""

    node: Node | None
    logs: np.ndarray


def checked_variables(circuit: Circuit, variables: Iterable[int]) -> list[int]:
    try:
        numbers = list(map(operator.index, variables))
    except TypeError as error:
        raise ValueError(f"variables are a list of column numbers, not {variables!r}") from error
    categories = circuit.categories.tolist()
    for number in numbers:
        if not 0 <= number < len(categories) or categories[number] == UNUSED:
            raise ValueError(f"the circuit has no variable {number}")
    if not numbers or len(set(numbers)) < len(numbers):
        raise ValueError(f"give one or more variables, each once, not {numbers}")
    return numbers


@torch.no_grad()
def restricted(
    circuit: Circuit, variables: Iterable[int], given: Any, query: str, tables: bool = False
) -> Node:
    """Return p(variables | given). Under the root, the sizes of each unit's weights add up to 1.

    Args:
        tables: refuse the variables unless all their leaves are tables.
    """
    circuit.require(query, "decomposable", "smooth")
    kept = set(checked_variables(circuit, variables))
    columns = circuit.columns
    batch = columns.nothing() if given is None else columns.read(given)
    if len(batch) != 1:
        raise ValueError(f"{query} takes one row of evidence, not {len(batch)}")
    if given is not None:
        require_possible(circuit.evaluate(given).log_abs)
    nodes = numbered_nodes(circuit.layers, copy=True)
    found: dict[Node, Scaled] = {}
    for layer in circuit.layers:
        if isinstance(layer, LeafLayer):
            own = nodes[layer.first : layer.first + layer.folds]
            found |= _leaves(layer, own, kept, batch)
    for leaf, (node, _) in found.items():
        if tables and node is not None and not isinstance(leaf, Table):
            raise ValueError(f"{query} needs discrete variables with table leaves, not {leaf}")
    everything = bottom_up(nodes[-1], lambda leaf: found[leaf], _product, _mix)
    assert everything.node is not None
    return sum_of([everything.node], np.exp([[-log_total(everything.node)]]).real)


def _leaves(
    layer: LeafLayer, nodes: list[Node], kept: set[int], batch: Batch
) -> dict[Node, Scaled]:
    found = {}
    seen = layer.observe(batch, torch.float64)
    dropped = [i for i, node in enumerate(nodes) if kept.isdisjoint(node.variables)]
    if dropped and not isinstance(layer, TableLayer):
        folds = torch.tensor(dropped, device=layer.variables.device)
        logs = layer.log_product(seen, folds, 1)[:, 0].cpu().numpy()
        found = {nodes[i]: Scaled(None, own + 0j) for i, own in zip(dropped, logs, strict=True)}
    values = batch.values[0].double().cpu().numpy()
    soft = None if batch.soft is None else batch.soft[0].cpu().numpy()
    known = ~np.isnan(values)
    if batch.bounds is not None:
        known |= batch.bounds[0].isfinite().any(1).cpu().numpy()
    for node in nodes:
        if isinstance(node, Table):
            (variable,), entries = node.variables, node.arrays["values"].astype(float)
            if soft is not None:
                entries *= soft[variable, : entries.shape[1]]
            elif known[variable]:
                entries *= np.arange(entries.shape[1]) == values[variable]
            found[node] = _table(node.variables, entries, variable in kept)
        elif node not in found:
            if not kept.issuperset(node.variables):
                raise ValueError(f"the variables of {node} must be kept or summed out together")
            if known[list(node.variables)].any() or (soft is not None and _soft(soft, node)):
                raise ValueError(f"the variables of {node} cannot be both kept and observed")
            arrays = dict(node.arrays)
            logs = arrays.pop("log_scale", np.zeros(node.width))
            found[node] = Scaled(node.restored(node.width, (), node.variables, arrays), logs + 0j)
    return found


def _soft(soft: np.ndarray, leaf: Node) -> bool:
    own = soft[list(leaf.variables), :2]
    return bool((own != own[:, :1]).any())


def _table(variables: tuple[int, ...], entries: np.ndarray, kept: bool) -> Scaled:
    if not kept:
        return Scaled(None, _log(entries.sum(1)))
    totals = abs(entries).sum(1)
    return Scaled(
        table(variables, entries / np.where(totals > 0, totals, 1)[:, None]), _log(totals)
    )


def _product(parts: list[tuple[Scaled, np.ndarray]]) -> Scaled:
    nodes = [select(own.node, units) for own, units in parts if own.node is not None]
    logs = np.sum([own.logs[units] for own, units in parts], 0)
    return Scaled(product_of(nodes) if nodes else None, logs)


def _mix(node: Node, inputs: list[Scaled]) -> Scaled:
    weights, logs = weights_of(node), np.concatenate([own.logs for own in inputs])
    sizes = np.where(weights != 0, logs.real, -np.inf)
    top = np.nan_to_num(sizes.max(1), neginf=0)
    weights = weights * np.exp(sizes - top[:, None]) * np.cos(logs.imag).round()
    children = [own.node for own in inputs if own.node is not None]
    if not children:
        return Scaled(None, _log(weights.sum(1)) + top)
    totals = abs(weights).sum(1)
    weights /= np.where(totals > 0, totals, 1)[:, None]
    merged, only = sum_of(children, weights), children[0]
    # A latent variable that is left with one child merges into it.
    if len(children) == 1 and isinstance(only, Table):
        merged = table(only.variables, weights @ only.arrays["values"])
    elif len(children) == 1 and isinstance(only, Sum):
        merged = sum_of(only.children, weights @ weights_of(only))
    return Scaled(merged, _log(totals) + top)


def _log(values: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(values + 0j)

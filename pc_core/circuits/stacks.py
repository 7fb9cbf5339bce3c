"""Sum layers of one shape, laid end to end, so that a GPU updates them all in a few kernels."""

import copy
from collections import defaultdict
from collections.abc import Hashable, Mapping

import torch
from torch import nn

from pc_core.circuits.layers import Counts, Layer, SumLayer

type Stacks = dict[Layer, list[Layer]]


def stacked_sums(layers: list[Layer]) -> Stacks:
    """Return layers that hold all the parameters, each with those whose weights now view it."""
    groups: dict[Hashable, list[Layer]] = defaultdict(list)
    for layer in layers:
        if isinstance(layer, SumLayer):
            groups[layer.weights.shape[1:], layer.signed, layer.weights.requires_grad].append(layer)
        else:
            groups[layer].append(layer)
    return {_joined(group) if len(group) > 1 else group[0]: group for group in groups.values()}


def _joined(group: list[Layer]) -> Layer:
    parts = [layer.get_parameter("weights") for layer in group]
    with torch.inference_mode(False), torch.no_grad():
        weights = torch.cat(tuple(parts))
        for part, view in zip(parts, weights.split([len(p) for p in parts]), strict=True):
            part.data = view
        whole = copy.copy(group[0])
        whole._parameters = {"weights": nn.Parameter(weights, parts[0].requires_grad)}
    whole.folds = len(weights)
    return whole


def by_layer(stacks: Stacks, counts: Mapping[Layer, Counts]) -> dict[Layer, Counts]:
    """Return views of the stacks' counts, for the layers in them."""
    views: dict[Layer, Counts] = {}
    for whole, own in counts.items():
        sizes = [layer.folds for layer in stacks[whole]]
        pieces = {name: tensor.split(sizes) for name, tensor in own.items()}
        for index, layer in enumerate(stacks[whole]):
            views[layer] = {name: split[index] for name, split in pieces.items()}
    return views

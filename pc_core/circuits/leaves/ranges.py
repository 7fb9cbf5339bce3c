"""Smoothing for ordered categories, such as brightness: neighbours share their evidence."""

import torch
from torch import Tensor

from pc_core.circuits.layers import blocks
from pc_core.circuits.leaves.table import TableLayer, ratio

_RANGES = 32


class Ranges:
    """Cuts the categories into ranges, and pulls each unit's shape inside a range to the data's.

    The mass of each range stays as it is. This is the exact M-step under a Dirichlet-tree prior.
    """

    def __init__(self, layer: TableLayer, prior: Tensor) -> None:
        self.layer = layer
        usual = prior.mean((0, 2))
        self.owner = _cut(usual)
        self.members = torch.nn.functional.one_hot(self.owner).T.to(usual)
        shape = usual[:, None] * (prior > 0)
        self.shape = ratio(shape, self._totals(shape))

    def pull(self, counts: Tensor, pseudocount: float, strength: float) -> None:
        """Adjust a table just estimated from `counts` and `pseudocount`."""
        for block in blocks(self.layer.table):
            table = self.layer.table[block, :-1]
            pull = strength / (counts[block].sum(1, keepdim=True) + pseudocount)
            masses = self.members @ table
            kept = (masses / (masses + pull)).index_select(1, self.owner)
            table.addcmul_(self.shape[block], pull).mul_(kept)

    def _totals(self, table: Tensor) -> Tensor:
        return (self.members @ table).index_select(1, self.owner)


def _cut(usual: Tensor) -> Tensor:
    """Return each category's range. A category as common as a whole range should be is alone."""
    categories = torch.arange(len(usual), device=usual.device)
    ranges = (categories * _RANGES // len(usual)).where(usual < 1 / _RANGES, _RANGES + categories)
    owner: Tensor = ranges.unique(return_inverse=True)[1]
    return owner

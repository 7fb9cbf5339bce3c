"""Layers of leaves."""

from pc_core.circuits.leaves.base import CountedLayer, LeafLayer, Prior
from pc_core.circuits.leaves.determinantal import DeterminantalLayer
from pc_core.circuits.leaves.gaussian import GaussianLayer
from pc_core.circuits.leaves.grid import GridLayer
from pc_core.circuits.leaves.multivariate import FullGaussianLayer, LowRankGaussianLayer
from pc_core.circuits.leaves.polynomial import PolynomialLayer
from pc_core.circuits.leaves.spline import SplineLayer
from pc_core.circuits.leaves.table import TableLayer

LEAF_LAYERS: dict[str, type[LeafLayer]] = {
    layer.node_type.kind: layer
    for layer in (
        TableLayer,
        GaussianLayer,
        FullGaussianLayer,
        LowRankGaussianLayer,
        GridLayer,
        SplineLayer,
        PolynomialLayer,
        DeterminantalLayer,
    )
}

__all__ = [
    "LEAF_LAYERS",
    "CountedLayer",
    "DeterminantalLayer",
    "LeafLayer",
    "PolynomialLayer",
    "Prior",
    "TableLayer",
]

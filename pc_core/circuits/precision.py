"""Decides when a circuit needs float64."""

import numpy as np
import torch
from torch import Tensor

from pc_core.circuits.evidence import CONTINUOUS
from pc_core.circuits.nodes import Node, in_order
from pc_core.circuits.statistics import mean_and_std

# Beyond this |mean| / std, float32 rounds a value by about a thousandth of the std.
_MAX_MEAN_TO_STD = 1e4
# Outside this range, a variance or a squared residual leaves float32's range.
_MIN_STD = 1e-12
_MAX_STD = 1e12
_FLOAT32 = np.finfo(np.float32)


def choose_parameter_dtype(root: Node) -> torch.dtype:
    """Return float32, or float64 if float32 cannot represent the parameters under `root`."""
    nodes = in_order(root) if isinstance(root, Node) else []
    return torch.float64 if any(map(_node_needs_float64, nodes)) else torch.float32


def rows_need_float64(values: Tensor, categories: Tensor) -> bool:
    """Return whether float32 cannot resolve a continuous column of `values` [N, D]."""
    continuous = categories == CONTINUOUS
    if not continuous.any():
        return False
    mean, std = (statistic[continuous].cpu().numpy() for statistic in mean_and_std(values))
    return _exceeds_float32(mean, std)


def _node_needs_float64(node: Node) -> bool:
    arrays = node.arrays
    if "mean" in arrays:
        if "scale" in arrays:
            return _exceeds_float32(arrays["mean"], np.linalg.norm(arrays["scale"], axis=2))
        std = np.exp(arrays["log_std"].astype(float))
        # A grid leaf has a std for each frequency, not for each variable.
        return _exceeds_float32(arrays["mean"], std.mean() if "log_gain" in arrays else std)
    weights = arrays.get("weights", arrays.get("values"))
    if weights is None or weights.dtype != np.float64:
        return False
    magnitudes = abs(weights[weights != 0])
    return bool(((magnitudes < _FLOAT32.tiny) | (magnitudes > _FLOAT32.max)).any())


def _exceeds_float32(mean: np.ndarray, std: np.ndarray) -> bool:
    return bool(((abs(mean) > _MAX_MEAN_TO_STD * std) | (std < _MIN_STD) | (std > _MAX_STD)).any())

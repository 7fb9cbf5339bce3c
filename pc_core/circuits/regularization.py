"""What `fit` does by default against overfitting: a validation split, and Gaussian smoothing."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pc_core.circuits.evidence import Batch
from pc_core.circuits.layers import Layer
from pc_core.circuits.leaves import CountedLayer, TableLayer
from pc_core.random import make_generator

# With this many values for each parameter, overfitting costs about 0.025 nats a value.
_SUFFICIENT_VALUES_PER_PARAMETER = 20
_VALIDATION_SHARE = 0.2
_MAX_VALIDATION_ROWS = 1024
_GAUSSIAN_SMOOTHINGS = 8.0, 1.0, 0.125, 0.0
_MIN_STANDARD_ERRORS = 2


def split_validation_rows(layers: list[Layer], data: Batch) -> tuple[Batch, Batch | None]:
    """Return training and validation rows, or `data` and None if `layers` can hardly overfit."""
    if len(data) < 2 or not _can_overfit(layers, data.values.numel()):
        return data, None
    count = min(max(1, int(_VALIDATION_SHARE * len(data))), _MAX_VALIDATION_ROWS)
    # A fixed seed gives all processes, and a later fit of the same rows, the same split.
    generator = make_generator(0, torch.device("cpu"))
    order = torch.randperm(len(data), generator=generator).to(data.values.device)
    return data[order[count:]], data[order[:count]]


def list_gaussian_smoothings(layers: list[Layer], data: Batch) -> tuple[float, ...]:
    """Return the Gaussian pseudocounts to compare on validation rows, strongest first."""
    gaussians = [x for x in layers if isinstance(x, CountedLayer) and not isinstance(x, TableLayer)]
    variables: list[Tensor] = [layer.variables.flatten() for layer in gaussians]
    if variables and _can_overfit(gaussians, len(data) * len(torch.cat(variables).unique())):
        return _GAUSSIAN_SMOOTHINGS
    return (0.0,)


def is_significant_gain(log_probs: Tensor, baseline: Tensor) -> bool:
    """Return whether `log_probs` [N] exceed the same rows' `baseline` by more than chance."""
    gains = log_probs - baseline
    if len(gains) < 2:
        return False
    return bool(gains.mean() > _MIN_STANDARD_ERRORS * gains.std() / len(gains) ** 0.5)


def _can_overfit(layers: Iterable[Layer], value_count: int) -> bool:
    parameters = (parameter for layer in layers for parameter in layer.parameters())
    parameter_count = sum(p.numel() for p in parameters if p.requires_grad)
    return parameter_count * _SUFFICIENT_VALUES_PER_PARAMETER > value_count

"""What a table of data says about each of its columns."""

import torch
from torch import Tensor

from pc_core.circuits.leaves import Prior

_BLOCK_ENTRIES = 2**22
# The lower bound on a Gaussian's std lies between these shares of its column's std.
_STD_FLOOR_RANGE = 1e-6, 1e-3
_SPACING_ROWS = 256
# The std of the error of rounding to an integer. A narrower Gaussian would fit the rounding.
_INTEGER_ROUNDING_STD = 12**-0.5


def row_blocks(values: Tensor) -> tuple[Tensor, ...]:
    return values.detach().split(max(1, _BLOCK_ENTRIES // values.shape[1]))


def mean_and_std(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return both [D] in float64, over what is observed. A constant column has a spread of 1."""
    count = sum((~block.isnan()).sum(0) for block in row_blocks(values))
    count = torch.as_tensor(count).clamp(min=1)
    estimate = sum(block.double().nansum(0) for block in row_blocks(values)) / count
    # The corrected two-pass algorithm: the residuals' mean is the rounding error of `estimate`.
    error = torch.zeros_like(estimate)
    squares = torch.zeros_like(estimate)
    for block in row_blocks(values):
        residuals = block - estimate
        error += residuals.nansum(0) / count
        squares += residuals.square_().nansum(0) / count
    mean = estimate + error
    std = (squares - error**2).clamp(min=0).sqrt()
    return mean, std.where(std > torch.finfo(std.dtype).eps * mean.abs(), 1)


def find_integer_columns(values: Tensor) -> Tensor:
    """Return whether [D] every observed value of each column is an integer."""
    is_integer = torch.ones(values.shape[1], dtype=torch.bool, device=values.device)
    for block in row_blocks(values) if values.is_floating_point() else ():
        is_integer &= ~(block.floor() < block).any(0)
    return is_integer


def frequencies(values: Tensor, categories: Tensor) -> Tensor:
    """Return how often each category comes up, [D, C], with one more row shared among them."""
    most = max(1, int(categories.max()))
    columns = (categories > 0).nonzero()[:, 0]
    counts = torch.zeros(len(categories) * (most + 1), dtype=torch.long, device=values.device)
    for block in row_blocks(values):
        codes = block[:, columns].float().nan_to_num_(most).long()
        counts += torch.bincount((codes + columns * (most + 1)).flatten(), minlength=len(counts))
    exists = torch.arange(most, device=values.device) < categories[:, None]
    smoothed = (
        counts.view(-1, most + 1)[:, :-1] + exists.double() / categories.clamp(min=1)[:, None]
    )
    return smoothed / smoothed.sum(1, keepdim=True).clamp(min=1)


def _find_spacing(values: Tensor) -> Tensor:
    """Return the median gap [D] between a sample's neighbouring distinct values, or inf."""
    sample = values[:: max(1, len(values) // _SPACING_ROWS)].double().sort(0).values
    gaps = sample.diff(dim=0, prepend=sample[:1])
    return gaps.where(gaps > 0, torch.nan).nanmedian(0).values.nan_to_num(torch.inf)


def column_prior(values: Tensor, categories: Tensor) -> Prior:
    least_std = torch.ones(len(categories), dtype=torch.float64, device=values.device)
    means = torch.zeros_like(least_std)
    variances = torch.zeros_like(least_std)
    if (continuous := categories == 0).any():
        measurements = values[:, continuous]
        means[continuous], std = mean_and_std(measurements)
        variances[continuous] = std**2
        rounding_std = std.clamp(max=_INTEGER_ROUNDING_STD) * find_integer_columns(measurements)
        # Outliers and distant clusters inflate `std`, but not the spacing of the values.
        spacing = _find_spacing(measurements).clamp(*(share * std for share in _STD_FLOOR_RANGE))
        least_std[continuous] = rounding_std.maximum(spacing)
    return Prior(frequencies(values, categories), least_std, means, variances)

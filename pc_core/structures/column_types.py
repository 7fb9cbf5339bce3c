"""Infers which columns of a table are categorical, and how many categories each has."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pc_core.circuits.evidence import CONTINUOUS
from pc_core.circuits.statistics import find_integer_columns, row_blocks

# Non-negative integers below this are always category codes.
_SMALL_CODE_LIMIT = 10
_BYTE_CATEGORIES = 256
_MIN_IMAGE_COLUMNS = 64


class CodeRule(NamedTuple):
    """When a column of larger integers, starting at 0 or 1, holds category codes.

    Attributes:
        max_categories: its largest value is below this.
        min_coverage: at least this share of the codes up to its largest value occur.
    """

    max_categories: int
    min_coverage: float


MIXED_RULE = CodeRule(max_categories=64, min_coverage=0.9)
# For learners that have no continuous leaves.
DISCRETE_RULE = CodeRule(max_categories=4096, min_coverage=0.5)


def infer_categories(rows: Tensor, rule: CodeRule = MIXED_RULE) -> Tensor:
    """Return the category count [D] of each column of `rows` [N, ...], or CONTINUOUS."""
    values = rows.flatten(1)
    minimum, maximum = _find_ranges(values)
    candidates = find_integer_columns(values) & (minimum >= 0)
    if candidates.all() and _is_image_data(rows, maximum):
        largest = int(maximum.max())
        count = _BYTE_CATEGORIES if largest >= _BYTE_CATEGORIES // 2 else max(2, largest + 1)
        return torch.full_like(maximum, count, dtype=torch.long)
    categorical = candidates & (maximum < _SMALL_CODE_LIMIT)
    undecided = candidates & ~categorical & (minimum <= 1) & (maximum < rule.max_categories)
    for column in undecided.nonzero()[:, 0].tolist():
        observed = values[:, column][~values[:, column].isnan()]
        code_count = len(observed.unique())
        # Where codes hardly repeat, they identify rows.
        is_repeated = len(observed) >= 2 * code_count
        is_dense = code_count >= rule.min_coverage * (int(maximum[column]) + 1)
        categorical[column] = is_repeated and is_dense
    return (maximum.where(categorical, 0) + 1).clamp(min=2).long().where(categorical, CONTINUOUS)


def preserve_column_types(sample: Tensor, rows: Tensor) -> Tensor:
    """Return `sample` with the further `rows` that make its inferred categories those of `rows`."""
    values = rows.flatten(1)
    maxima, maximum_indices = values.nan_to_num(0).max(0)
    lacks_maximum = (sample.flatten(1).nan_to_num(0).amax(0) < maxima) & (maxima % 1 == 0)
    sample = torch.cat([sample, rows[maximum_indices[lacks_maximum].unique()]])
    for rule in MIXED_RULE, DISCRETE_RULE:
        expected = infer_categories(rows, rule)
        for column in (infer_categories(sample, rule) != expected).nonzero()[:, 0].tolist():
            entries = values[:, column].nan_to_num(0)
            if expected[column] == CONTINUOUS:
                indices = torch.stack([entries.argmin(), (entries % 1).argmax()])
            else:
                absent = ~torch.isin(entries, sample.flatten(1)[:, column])
                indices = absent.nonzero()[:, 0]
            sample = torch.cat([sample, rows[indices.unique()]])
        if not torch.equal(infer_categories(sample, rule), expected):
            return rows
    return sample


def _find_ranges(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's observed minimum and maximum; inf and 0 if it has no value."""
    minimum = torch.full(values.shape[1:], math.inf, dtype=torch.float64, device=values.device)
    maximum = torch.zeros_like(minimum)
    for block in row_blocks(values):
        minimum = minimum.minimum(block.nan_to_num(math.inf).amin(0))
        maximum = maximum.maximum(block.nan_to_num(0).amax(0))
    return minimum, maximum


def _is_image_data(rows: Tensor, maximum: Tensor) -> bool:
    """Return whether non-negative integer `rows` are pixels, which share one range of values."""
    if maximum.max() >= _BYTE_CATEGORIES:
        return False
    if rows.ndim > 2 or (rows.dtype == torch.uint8 and maximum.max() == _BYTE_CATEGORIES - 1):
        return True
    return len(maximum) >= _MIN_IMAGE_COLUMNS and bool(maximum.median() >= _SMALL_CODE_LIMIT)

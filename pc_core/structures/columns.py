"""Training data, and the type of each of its columns."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from pc_core.arrays import as_tensor, get_column_names
from pc_core.circuits.evidence import Columns
from pc_core.circuits.folding import check_limit
from pc_core.circuits.nodes import MAX_CATEGORIES
from pc_core.devices import choose_device
from pc_core.structures.column_types import MIXED_RULE, CodeRule, infer_categories

# Column statistics are [D, C] matrices, padded to the largest category count C.
_MAX_PADDING = 2**25

type Categories = int | Sequence[int] | None


class Data(NamedTuple):
    """Checked `values` [N, D], if there are any, and each column's `categories`."""

    values: Tensor | None
    categories: Tensor
    shape: tuple[int, ...]
    column_names: tuple[str, ...] | None


def placed(rows: Any) -> Tensor:
    """A tensor stays on its device; other rows go to CUDA if there is one."""
    values = as_tensor(rows, "the data").detach()
    return values if isinstance(rows, Tensor) else values.to(choose_device())


def describe(
    rows: Any,
    categories: Categories,
    shape: Sequence[int] | None = None,
    rule: CodeRule = MIXED_RULE,
) -> Data:
    values = None if rows is None else placed(rows)
    if shape is None:
        if values is None or values.ndim < 2 or not values.numel():
            found = None if values is None else list(values.shape)
            raise ValueError(f"the data must have shape [N, D] and not be empty; it is {found}")
        shape = values.shape[1:]
    count = math.prod(shape)
    if categories is None:
        if values is None:
            raise ValueError("without data, give `categories`")
        is_shaped = values.shape[1:].numel() == count
        sizes = infer_categories(values.reshape(-1, *shape) if is_shaped else values, rule)
    else:
        sizes = as_tensor(categories, "categories")
        if sizes.is_floating_point() or sizes.shape not in [(), (count,)] or (sizes < 0).any():
            raise ValueError(
                f"categories must be a whole number, or one for each of the {count} columns; "
                "0 is continuous"
            )
        sizes = sizes.long().expand(count)
    _check_category_counts(sizes)
    names = get_column_names(rows)
    sizes = sizes.to(choose_device() if values is None else values.device)
    if values is not None:
        values = Columns(sizes, tuple(shape), names).read(values).values
    return Data(values, sizes, tuple(shape), names)


def _check_category_counts(sizes: Tensor) -> None:
    largest = int(sizes.max())
    check_limit("categories in one column", largest, MAX_CATEGORIES)
    padding = len(sizes) * largest - int(sizes.sum())
    check_limit("entries of padding up to the largest category count", padding, _MAX_PADDING)

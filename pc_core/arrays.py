"""Converts lists, arrays, masked arrays and data frames to tensors, and reads column names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pc_core.gradient_guard import unwrap_tensor

# float64 represents every integer up to this magnitude.
_MAX_EXACT_INTEGER = 2**53


def as_tensor(given: Any, name: str) -> Tensor:
    """Return `given` as a real tensor, with NaN for None and for masked or null entries.

    Args:
        given: a tensor, an array, nested lists, or a pandas, Polars or Arrow data frame.
        name: what error messages call `given`.

    Raises:
        ValueError: if an entry is not a real number, or is an integer that float64 would round.
    """
    if not isinstance(given, Tensor):
        array = _convert_table(given, name) if _get_labels(given) else _convert_array(given, name)
        given = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    elif given.is_complex():
        raise ValueError(f"{name} must be real numbers, not {given.dtype}")
    return unwrap_tensor(given.to(torch.uint8) if given.dtype == torch.bool else given)


def get_column_names(rows: Any) -> tuple[str, ...] | None:
    """Return the column names of a data frame, a structured array or one row as a Series."""
    labels = _get_labels(rows)
    if not labels and getattr(rows, "ndim", None) == 1 and hasattr(rows, "keys"):
        labels = list(rows.keys())
    return tuple(map(str, labels)) or None


def find_column_order(rows: Any, expected: Sequence[str] | None, name: str) -> list[int] | None:
    """Return the index in `rows` of each `expected` column, or None to match by position.

    Raises:
        ValueError: if `rows` has column names, and they are not a permutation of `expected`.
    """
    if expected is None or (actual := get_column_names(rows)) in (None, tuple(expected)):
        return None
    assert actual is not None
    indices = {column: index for index, column in enumerate(actual)}
    if len(indices) == len(actual) == len(expected) and indices.keys() == set(expected):
        return [indices[column] for column in expected]
    if actual == tuple(map(str, range(len(actual)))):
        return None  # the labels that pandas gives to unnamed columns
    missing = [column for column in expected if column not in indices]
    unexpected = sorted(indices.keys() - set(expected))
    raise ValueError(
        f"{name} must have each of the circuit's {len(expected)} columns once; "
        f"missing: {missing[:10]}, unexpected: {unexpected[:10]}"
    )


def require_exact_integers(integers: np.ndarray | Tensor, name: str) -> None:
    """Raise if `integers` has an entry that conversion to float64 may round."""
    if 0 not in integers.shape:
        magnitude = max(int(integers.max()), -int(integers.min()))
        if magnitude > _MAX_EXACT_INTEGER:
            raise ValueError(
                f"{name} has an integer of magnitude {magnitude}, and float64 is exact up to "
                "2**53; subtract an offset, or convert it to floating point"
            )


def _get_labels(table: Any) -> list[Any]:
    if isinstance(table, np.ndarray):
        return list(table.dtype.names or ())
    # On the class, since a Series also exposes its entries as attributes.
    for attribute in "column_names", "columns":
        if hasattr(type(table), attribute):
            return list(getattr(table, attribute))
    return []


def _convert_table(table: Any, name: str) -> np.ndarray:
    """Convert column by column, since each has its own dtype and null values."""
    has_items = hasattr(type(table), "items")
    columns = table.items() if has_items else ((key, table[key]) for key in _get_labels(table))
    return np.stack(
        [_convert_array(column, f"column {label!r} of {name}") for label, column in columns], -1
    )


def _convert_array(given: Any, name: str) -> np.ndarray:
    try:
        is_masked = np.ma.isMaskedArray(given) or (
            isinstance(given, list | tuple) and any(map(np.ma.isMaskedArray, given))
        )
        array = np.ma.asarray(given) if is_masked else np.asarray(given)
        if array.dtype.kind in "cmM":
            raise TypeError(f"its dtype is {array.dtype}")
        missing = np.ma.getmask(array)
        if array.dtype == object and hasattr(given, "isna"):
            missing = np.asarray(given.isna())
        array = np.ma.filled(array, 0) if is_masked else array
        integers = array if array.dtype.kind in "iu" and array.itemsize == 8 else None
        if missing.any():
            array = np.where(missing, np.nan, array)
        if array.dtype.kind not in "bif" and array.dtype != np.uint8:
            array = array.astype(np.float64, casting="unsafe")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers, in rows of one length: {error}") from error
    if integers is not None:
        require_exact_integers(integers, name)
    return array

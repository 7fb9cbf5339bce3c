"""Nodes, from which a circuit is built. Each is a vector of units over one set of variables."""

import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch

from pc_core.gradient_guard import require_no_gradient

MAX_CATEGORIES = 2**20
MAX_PIECES = 1024
_SUM_TOLERANCE = 1e-4
# The standard deviations that a new spline's pieces cover.
_SPLINE_SPAN = 6


class Node:
    """A vector of `width` functions.

    Attributes:
        variables: the columns that a leaf reads; empty for other nodes.
        arrays: the parameters, each with the units first unless they share it.
    """

    kind: ClassVar[str]
    children: tuple["Node", ...] = ()
    variables: tuple[int, ...] = ()
    arrays: Mapping[str, np.ndarray] = {}
    width: int

    @classmethod
    def restored(
        cls,
        width: int,
        children: tuple["Node", ...],
        variables: tuple[int, ...],
        arrays: Mapping[str, np.ndarray],
    ) -> Self:
        """Return a node from parts that are known to be valid."""
        node = cls.__new__(cls)
        node.width, node.children, node.variables, node.arrays = width, children, variables, arrays
        return node

    def __repr__(self) -> str:
        over = f"{len(self.children)} children" if self.children else list(self.variables)
        return f"{type(self).__name__}({over}, width={self.width})"


class Product(Node):
    """Multiplies children of one width, unit by unit."""

    kind = "product"

    def __init__(self, children: Iterable[Node]) -> None:
        self.children = _children(children)
        widths = sorted({child.width for child in self.children})
        if len(widths) > 1:
            raise ValueError(f"a Product's children must have one width, not {widths}; see Outer")
        self.width = widths[0]


class Outer(Node):
    """Multiplies every combination of its children's units; the last child's vary fastest."""

    kind = "outer"

    def __init__(self, children: Iterable[Node]) -> None:
        self.children = _children(children)
        self.width = math.prod(child.width for child in self.children)


class Sum(Node):
    """Weighted sums of all its children's units, laid end to end.

    Args:
        weights: [inputs] for one sum or [width, inputs] for several; equal by default. They need
            not add up to 1, and may be negative.
    """

    kind = "sum"

    def __init__(self, children: Iterable[Node], weights: Any = None) -> None:
        self.children = _children(children)
        inputs = sum(child.width for child in self.children)
        matrix = checked_array(
            np.full(inputs, 1 / inputs) if weights is None else weights, "weights", 2
        )
        if matrix.shape[1] != inputs:
            raise ValueError(f"a Sum of {inputs} inputs was given {matrix.shape[1]} weights")
        self.width, self.arrays = len(matrix), {"weights": matrix}


class Table(Node):
    """Any function of a discrete variable: `values` is [categories] or [width, categories]."""

    kind = "table"

    def __init__(self, variable: int, values: Any) -> None:
        table = checked_array(values, "values", 2)
        self.variables = checked_columns([variable])
        self.width, self.arrays = len(table), {"values": table}


class Categorical(Table):
    """A distribution over 0, 1, ...: `probs` is [categories] or [width, categories]."""

    def __init__(self, variable: int, probs: Any) -> None:
        super().__init__(variable, probs)
        table = self.arrays["values"]
        if table.min() < 0:
            raise ValueError(f"variable {variable} has a negative probability")
        totals = table.sum(1)
        worst = totals[abs(totals - 1).argmax()]
        if abs(worst - 1) > _SUM_TOLERANCE:
            raise ValueError(f"the probabilities of variable {variable} sum to {worst:.6g}, not 1")


class Bernoulli(Table):
    """A variable that is 1 with probability `p`, a number or [width], and otherwise 0."""

    def __init__(self, variable: int, p: Any) -> None:
        one = checked_array(p, "p", 1)
        if one.min() < 0 or one.max() > 1:
            raise ValueError(f"the probability of variable {variable} must be between 0 and 1")
        super().__init__(variable, np.stack([1 - one, one], 1))


class Indicator(Table):
    """1 where the variable equals `value`, a category or [width] of them, and 0 elsewhere."""

    def __init__(self, variable: int, value: Any) -> None:
        values = checked_array(value, "value", 1)
        if values.min() < 0 or values.max() >= MAX_CATEGORIES or (values % 1).any():
            raise ValueError(
                f"an indicator's value must be a whole number from 0 to {MAX_CATEGORIES - 1:,}"
            )
        super().__init__(variable, values[:, None] == np.arange(max(2, values.max() + 1)))


class Gaussian(Node):
    """A normal density; `mean` and the standard deviation `std` are numbers or [width]."""

    kind = "gaussian"

    def __init__(self, variable: int, mean: Any = 0.0, std: Any = 1.0) -> None:
        self.variables = checked_columns([variable])
        self.width, self.arrays = _same_width(
            mean=checked_array(mean, "mean", 1), log_std=_log(std, 1)
        )


class MultivariateGaussian(Node):
    """A normal density over d variables: `mean` [width, d] and `covariance` [width, d, d].

    The width may be left out of either.
    """

    kind = "full_gaussian"

    def __init__(self, variables: Iterable[int], mean: Any, covariance: Any) -> None:
        self.variables = checked_columns(variables)
        size = len(self.variables)
        scale = _root(checked_array(covariance, "covariance", 3, (size, size)), "covariance")
        self.width, self.arrays = _same_width(
            mean=checked_array(mean, "mean", 2, (size,)), scale=scale
        )


class LowRankGaussian(Node):
    """A normal density over d variables with covariance `factor @ factor.T + diag(std ** 2)`.

    `mean` and `std` are [width, d] and `factor` is [width, d, rank]; the width may be left out.
    """

    kind = "low_rank_gaussian"

    def __init__(self, variables: Iterable[int], mean: Any, factor: Any, std: Any) -> None:
        self.variables = checked_columns(variables)
        size = (len(self.variables),)
        self.width, self.arrays = _same_width(
            mean=checked_array(mean, "mean", 2, size),
            factor=checked_array(factor, "factor", 3, size),
            log_std=_log(std, 2, size),
        )


class GridGaussian(Node):
    """Normal densities over a grid of any dimension, in terms of its cosine transform.

    The units differ in `mean` [width, d] and in `gain` [width], which scales one shared covariance.

    Args:
        variables: the grid's, row by row.
        std: of each cosine coefficient, in the shape of the grid.
        correlation: [c, c], between the c coefficients of lowest frequency. The others are
            independent.
    """

    kind = "grid_gaussian"

    def __init__(
        self,
        variables: Iterable[int],
        mean: Any,
        std: Any,
        correlation: Any = ((1.0,),),
        gain: Any = 1.0,
    ) -> None:
        self.variables = checked_columns(variables)
        size = len(self.variables)
        log_std = _log(std, np.ndim(std))
        mixing = _root(checked_array(correlation, "correlation", 2), "correlation")
        if log_std.size != size or len(mixing) > size:
            raise ValueError(f"std must have {size} entries, and correlation at most as many rows")
        self.width, units = _same_width(
            mean=checked_array(mean, "mean", 2, (size,)), log_gain=_log(gain, 1, name="gain")
        )
        self.arrays = {**units, "log_std": log_std, "mixing": mixing}


class SplineGaussian(Node):
    """The density of x where a linear rational spline of x is standard normal.

    It starts as `Gaussian(variable, mean, std)`, and fitting bends the spline's `pieces`.
    """

    kind = "spline"

    def __init__(self, variable: int, mean: Any = 0.0, std: Any = 1.0, pieces: int = 16) -> None:
        if not isinstance(pieces, int) or not 2 <= pieces <= MAX_PIECES or pieces % 2:
            raise ValueError(f"pieces must be an even number from 2 to {MAX_PIECES}")
        self.variables = checked_columns([variable])
        self.width, self.arrays = _same_width(
            mean=checked_array(mean, "mean", 1),
            log_std=_log(std, 1),
            offset=np.zeros(1),
            log_heights=np.full((1, pieces), math.log(_SPLINE_SPAN / pieces)),
            log_slopes=np.zeros((1, pieces + 1)),
        )


class Polynomial(Node):
    """A polynomial in a continuous variable; `coefficients` [width, n] start at the constant."""

    kind = "polynomial"

    def __init__(self, variable: int, coefficients: Any) -> None:
        self.variables = checked_columns([variable])
        self.width, self.arrays = _same_width(
            centre=np.zeros(1),
            coefficients=checked_array(coefficients, "coefficients", 2),
            exponent=np.zeros((1, 3)),
        )


class Determinantal(Node):
    """A determinantal point process over d binary variables, with `kernel` L [width, d, d].

    The variables at 1 are a set A, of probability det(L[A, A]) / det(L + I). L need not be
    symmetric, but L + Lᵀ must be positive semidefinite.
    """

    kind = "determinantal"

    def __init__(self, variables: Iterable[int], kernel: Any) -> None:
        self.variables = checked_columns(variables)
        matrix = checked_array(kernel, "the kernel", 3, (len(self.variables),) * 2)
        # Scaled to a unit diagonal, so that items of very different sizes keep their precision.
        sizes = np.sqrt(abs(matrix.diagonal(0, 1, 2)))[..., None]
        safe = np.where(sizes > 0, sizes, 1)
        values, axes = np.linalg.eigh((matrix + matrix.mT) / 2 / safe / safe.mT)
        if values.min() < -1e-5 * max(1, values.max()):
            raise ValueError("the kernel must be positive semidefinite")
        values[values < 1e-15 * len(self.variables) * values.max(1, keepdims=True)] = 0
        factor = sizes * axes * np.sqrt(values)[:, None]
        self.width, self.arrays = _same_width(factor=factor, skew=(matrix - matrix.mT) / 4)


def in_order(root: Node) -> list[Node]:
    """Return each node under `root` once, depth first, children before their parents."""
    order, seen, stack = [], {root}, [(root, iter(root.children))]
    while stack:
        node, rest = stack[-1]
        for child in rest:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(child.children)))
                break
        else:
            order.append(node)
            stack.pop()
    return order


def _children(children: Iterable[Node]) -> tuple[Node, ...]:
    nodes = tuple(children) if isinstance(children, Iterable) else ()
    if not nodes or not all(isinstance(node, Node) for node in nodes):
        raise ValueError("children must be a list of one or more nodes")
    return nodes


def checked_columns(variables: Iterable[int]) -> tuple[int, ...]:
    try:
        numbers = tuple(map(operator.index, variables))
    except TypeError as error:
        raise ValueError(f"variables are column numbers, not {variables!r}") from error
    if not numbers or min(numbers) < 0 or len(set(numbers)) < len(numbers):
        raise ValueError(f"variables must be distinct column numbers from 0, not {list(numbers)}")
    return numbers


def checked_array(given: Any, name: str, ndim: int, sizes: tuple[int, ...] = ()) -> np.ndarray:
    """Return `given` with its units first; `sizes` are what the next dimensions must be."""
    require_no_gradient(given, name)
    if isinstance(given, torch.Tensor):
        given = given.detach().cpu().double().numpy()
    if np.ma.is_masked(given):
        raise ValueError(f"{name} must not have masked entries")
    # A broadcast array stands in for large parameters, and is never spelt out.
    stand_in = isinstance(given, np.ndarray) and given.size > 0 and not any(given.strides)
    try:
        array = given if stand_in and given.dtype.kind == "f" else np.array(given, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers") from error
    shape = list(array.shape)
    if array.ndim == ndim - 1:
        array = array[None]
    if array.ndim != ndim or array.size == 0 or array.shape[1 : 1 + len(sizes)] != sizes:
        raise ValueError(f"{name} has the wrong shape, {shape}")
    if not np.isfinite(array.flat[0] if stand_in else array).all():
        raise ValueError(f"{name} must be finite")
    return array


def _log(std: Any, ndim: int, sizes: tuple[int, ...] = (), name: str = "std") -> np.ndarray:
    array = checked_array(std, name, ndim, sizes)
    if array.min() <= 0:
        raise ValueError(f"{name} must be positive")
    return np.log(array)


def _root(matrix: np.ndarray, name: str) -> np.ndarray:
    square = matrix.shape[-1] == matrix.shape[-2]
    if not square or abs(matrix - matrix.mT).max() > 1e-5 * abs(matrix).max():
        raise ValueError(f"a {name} must be symmetric")
    try:
        return np.linalg.cholesky(matrix.astype(np.float64))
    except np.linalg.LinAlgError as error:
        raise ValueError(f"a {name} must be positive definite") from error


def _same_width(**arrays: np.ndarray) -> tuple[int, dict[str, np.ndarray]]:
    widths = [len(array) for array in arrays.values()]
    width = max(widths)
    if set(widths) - {1, width}:
        raise ValueError(f"a leaf's parameters must have one width, not {widths}")
    return width, {name: np.broadcast_to(a, (width, *a.shape[1:])) for name, a in arrays.items()}

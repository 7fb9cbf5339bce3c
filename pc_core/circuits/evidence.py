"""What is known about each row, as users give it and as the passes read it."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pc_core.arrays import as_tensor, find_column_order, get_column_names, require_exact_integers
from pc_core.gradient_guard import guard_gradient

CONTINUOUS = 0
UNUSED = -1
_CHECK_ENTRIES = 2**22


@dataclass(frozen=True)
class Evidence:
    """Knowledge beyond plain values; every query takes it in place of rows.

    Each array is [N, D], or [D] for all rows alike.

    Attributes:
        values: the observations; NaN where there is none.
        noise: the standard deviation of Gaussian noise on each continuous value; 0 is exact.
        soft: a likelihood for each category of discrete variables: [N, D, C] or [D, C], or a
            mapping from variables to [N, C] or [C].
        lower: the least that each variable may be, included; NaN or -inf for no bound.
        upper: the most that it may be, included; NaN or inf for no bound.
    """

    values: Any = None
    noise: Any = None
    soft: Any = None
    lower: Any = None
    upper: Any = None


def list_input_tensors(x: Any) -> list[Tensor]:
    """Return the tensors that the caller passed as rows, or in the fields of an `Evidence`."""
    parts = list(vars(x).values()) if isinstance(x, Evidence) else [x]
    if isinstance(x, Evidence) and isinstance(x.soft, Mapping):
        parts += x.soft.values()
    return [part for part in parts if isinstance(part, Tensor)]


def guard_evidence(result: Tensor, query: str, evidence: Any) -> Tensor:
    """Return `result`, such that backpropagation to `evidence` raises.

    This is for rows that were drawn or maximised, which are constants to the parameters.
    """
    return guard_gradient(result, query, list_input_tensors(evidence))


@dataclass(frozen=True)
class Batch:
    """Checked evidence. Each tensor has the rows first.

    Attributes:
        soft: [N, D, C], with the bounds and values of discrete variables in it; at most 1.
        bounds: [N, D, 2], for continuous variables that are not known exactly.
        log_factor: [N], what the evidence's likelihood has beyond these.
        labels: for product layers, by their first node: the unit [N, F] that is on, or -1.
    """

    values: Tensor
    noise: Tensor | None = None
    soft: Tensor | None = None
    bounds: Tensor | None = None
    log_factor: Tensor | None = None
    labels: Mapping[int, Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Tensor) -> "Batch":
        if isinstance(rows, slice):
            return self._each(lambda tensor: tensor[rows])
        return self._each(lambda tensor: tensor.index_select(0, rows))

    def repeated(self, times: int) -> "Batch":
        """Return each row that many times in turn; a single row is not copied."""
        return self._each(lambda t: t[:, None].expand(-1, times, *t.shape[1:]).flatten(0, 1))

    def _each(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        parts = self.noise, self.soft, self.bounds, self.log_factor
        noise, soft, bounds, factor = (None if part is None else change(part) for part in parts)
        labels = {first: change(units) for first, units in self.labels.items()}
        return Batch(change(self.values), noise, soft, bounds, factor, labels)

    @property
    def is_plain(self) -> bool:
        """Whether the passes read nothing of it but the values."""
        return self.noise is None and self.soft is None and self.bounds is None and not self.labels

    @property
    def exact(self) -> Tensor:
        """Where the value is known without noise."""
        seen = ~self.values.isnan()
        return seen if self.noise is None else seen & (self.noise == 0)


class Columns:
    """The variables of a circuit, against which evidence is checked.

    Attributes:
        categories: for each column, how many it has, or CONTINUOUS or UNUSED.
        shape: another shape in which a row may be given, such as an image's.
        names: the column names by which data frames are matched; None matches by position.
    """

    def __init__(
        self, categories: Tensor, shape: tuple[int, ...], names: tuple[str, ...] | None = None
    ) -> None:
        self.names = names
        self.categories, self.shape, self.device = categories, shape, categories.device
        self.discrete = categories > 0
        self.most = max(0, int(categories.max()))

    def nothing(self) -> Batch:
        """Return one row in which nothing is observed."""
        return Batch(torch.full((1, len(self.categories)), math.nan, device=self.device))

    def read(self, given: Any) -> Batch:
        if not isinstance(given, Evidence):
            return Batch(self._values(given))
        values = self.nothing().values if given.values is None else self._values(given.values)
        soft = None if given.soft is None else self._soft(given.soft)
        noise = None if given.noise is None else self._noise(given.noise)
        bounds = None
        if given.lower is not None or given.upper is not None:
            lower, upper = (
                self._rows(self.nothing().values if bound is None else bound, "a bound").double()
                for bound in (given.lower, given.upper)
            )
            lower, upper = _same_rows(_or(lower, -math.inf), _or(upper, math.inf))
            if (lower > upper).any():
                raise ValueError("a lower bound is above its upper bound")
            bounds = torch.stack([lower, upper], 2).detach()
        return self._settled(Batch(*_same_rows(values, noise, soft, bounds)))

    def both(self, first: Batch, second: Batch) -> Batch:
        """Return the evidence that both hold."""
        rows = len(_same_rows(first.values, second.values)[0])
        a, b = (batch.repeated(rows) if len(batch) == 1 else batch for batch in (first, second))
        twice = ~a.values.isnan() & ~b.values.isnan()
        if (twice & ~(a.exact & b.exact)).any():
            raise ValueError("a variable with a noisy value cannot be observed a second time")
        clash = (twice & (a.values != b.values)).any(1)
        factors = [batch.log_factor for batch in (a, b) if batch.log_factor is not None]
        noises = [x.noise * ~x.values.isnan() for x in (a, b) if x.noise is not None]
        softs = [batch.soft for batch in (a, b) if batch.soft is not None]
        bounds = a.bounds if b.bounds is None else b.bounds
        if a.bounds is not None and b.bounds is not None:
            lower = a.bounds[..., 0].maximum(b.bounds[..., 0])
            bounds = torch.stack([lower, a.bounds[..., 1].minimum(b.bounds[..., 1])], 2)
            bounds[..., 1].clamp_(min=lower)
        joined = Batch(
            _or(a.values.double(), b.values.double()),
            torch.stack(noises).sum(0) if noises else None,
            torch.stack(softs).prod(0) if softs else None,
            bounds,
            sum(factors, (~clash).double().log()),
        )
        return self._settled(joined)

    def _settled(self, batch: Batch) -> Batch:
        """Give each kind of leaf the one form of evidence that it reads."""
        soft, bounds, values = batch.soft, batch.bounds, batch.values
        factor = batch.log_factor
        if factor is None:
            factor = torch.zeros(len(batch), dtype=torch.float64, device=self.device)
        codes = torch.arange(self.most, device=self.device)
        if bounds is not None:
            lower, upper = bounds.unbind(2)
            outside = batch.exact & ((values < lower) | (values > upper))
            factor = factor.masked_fill(outside.any(1), -math.inf)
            if (bounds.isfinite().any(2) & self.discrete).any():
                inside = (lower[..., None] <= codes) & (codes <= upper[..., None])
                soft = inside.double() if soft is None else soft * inside
            open_ = bounds.new_tensor([-math.inf, math.inf])
            bounds = torch.where((batch.exact | self.discrete)[..., None], open_, bounds)
            bounds = None if (bounds == open_).all() else bounds
        if soft is not None:
            soft = soft * ((values[..., None] == codes) | values[..., None].isnan())
            soft = soft * (codes < self.categories[:, None])
            top = soft.amax(2).where(self.discrete, 1)
            factor = factor + top.log().sum(1)
            soft = soft / top.where(top > 0, 1)[..., None]
        return dataclasses.replace(batch, soft=soft, bounds=bounds, log_factor=factor)

    def align(self, given: Any, name: str) -> Tensor:
        """Return `given` as a tensor, with named columns in the order of `names`."""
        if self.names and isinstance(given, list | tuple) and given and get_column_names(given[0]):
            return torch.stack([self.align(row, name) for row in given])
        order = find_column_order(given, self.names, name)
        tensor = as_tensor(given, name)
        return tensor if order is None else tensor[..., order]

    def _rows(self, given: Any, name: str) -> Tensor:
        tensor = self.align(given, name)
        count = len(self.categories)
        shapes = [(count,), self.shape, self.shape[self.shape[0] == 1 :] or (1,)]
        if tensor.shape[1:] not in shapes and tensor.shape not in shapes:
            wanted = f"[N, {count}]"
            if len(self.shape) > 1:
                wanted += f" or [N, {', '.join(map(str, self.shape))}]"
            raise ValueError(f"{name} must have shape {wanted}, not {list(tensor.shape)}")
        return tensor.reshape(-1, count).to(self.device)

    def _values(self, given: Any) -> Tensor:
        values = self._rows(given, "the rows")
        if not values.numel():
            return values
        if not values.is_floating_point():
            least, most = values.aminmax()
            if int(least) >= 0 and int(most) < int(self.categories.min()):
                return values
            if values.element_size() >= 4 and not self.discrete.all():
                # Type promotion would round these integers to float32.
                require_exact_integers(values, "the rows")
                values = values.double()
        size = max(1, _CHECK_ENTRIES // values.shape[1])
        for start in range(0, len(values), size):
            block = values[start : start + size].detach()
            block = block.float() if block.element_size() < 4 else block
            # Comparisons with NaN are false, so missing values pass.
            wrong = (block < 0) | (block >= self.categories) | (block.floor() < block)
            wrong = (wrong & self.discrete) | block.isinf()
            if wrong.any():
                row, column = wrong.nonzero()[0].tolist()
                count = int(self.categories[column])
                allowed = (
                    f"its categories are 0 to {count - 1} (a structure's `categories` sets them)"
                    if count > 0
                    else "it must be finite"
                )
                label = column if self.names is None else repr(self.names[column])
                raise ValueError(
                    f"row {start + row} has {float(block[row, column]):g} in column {label}, but "
                    f"{allowed}; NaN marks a missing value"
                )
        return values

    def _noise(self, given: Any) -> Tensor:
        noise = self.align(given, "noise").to(self.device)
        noise = self._rows(noise * ~self.discrete if noise.ndim == 0 else noise, "noise").double()
        if not ((noise >= 0) & noise.isfinite()).all():
            raise ValueError("noise must be finite and at least 0")
        if ((noise > 0) & self.discrete).any():
            raise ValueError("noise is for continuous variables; use `soft` for discrete ones")
        return noise.detach()

    def _soft(self, given: Any) -> Tensor:
        count = len(self.categories)
        if not self.most:
            raise ValueError("`soft` is for discrete variables; use `noise` for continuous ones")
        if isinstance(given, Mapping):
            parts = [torch.atleast_2d(as_tensor(part, "soft")) for part in given.values()]
            parts = _same_rows(*parts)
            shape = len(parts[0]) if parts else 1, count, self.most
            soft = torch.ones(shape, dtype=torch.float64, device=self.device)
            for variable, part in zip(given, parts, strict=True):
                size = int(self.categories[variable]) if variable in range(count) else 0
                if part.shape[1:] != (size,):
                    raise ValueError(
                        f"variable {variable} has {max(size, 0)} categories, and its soft "
                        f"evidence has shape {list(part.shape)}"
                    )
                soft[:, variable, :size] = part
        else:
            soft = as_tensor(given, "soft").to(self.device, torch.float64)
            if soft.ndim > 3 or soft.shape[-2:] != (count, self.most):
                wanted = f"[N, {count}, {self.most}]"
                raise ValueError(f"soft must have shape {wanted}, not {list(soft.shape)}")
            soft = soft.reshape(-1, count, self.most)
        if not ((soft >= 0) & soft.isfinite()).all():
            raise ValueError("soft evidence must be finite and at least 0")
        return soft.detach()


def _or(values: Tensor, default: Tensor | float) -> Tensor:
    return torch.where(values.isnan(), default, values)


def _same_rows(*tensors: Any) -> list[Any]:
    counts = {len(tensor) for tensor in tensors if tensor is not None} - {1}
    if len(counts) > 1:
        raise ValueError(f"the parts of the evidence have {sorted(counts)} rows")
    rows = counts.pop() if counts else 1
    return [None if t is None else t.expand(rows, *t.shape[1:]) for t in tensors]

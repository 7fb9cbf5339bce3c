"""The circuit that users hold."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pc_core.arrays import as_tensor, get_column_names
from pc_core.checks import validate_integer
from pc_core.circuits import distillation, drawing, fitting, properties, queries, saving
from pc_core.circuits.engine import Engine
from pc_core.circuits.evidence import (
    CONTINUOUS,
    UNUSED,
    Batch,
    Columns,
    Evidence,
    guard_evidence,
    list_input_tensors,
)
from pc_core.circuits.folding import MAX_VARIABLES, fold, numbered_nodes, unfold
from pc_core.circuits.gradients import LogLikelihood
from pc_core.circuits.layers import Layer
from pc_core.circuits.nodes import Node
from pc_core.circuits.precision import choose_parameter_dtype, rows_need_float64
from pc_core.devices import choose_device
from pc_core.files import load_model, save_model, write_atomically
from pc_core.gradient_guard import guard_gradient
from pc_core.random import make_generator


class SignedLog(NamedTuple):
    sign: Tensor
    log_abs: Tensor


class Circuit(nn.Module):
    """A probabilistic circuit over columns 0 to D - 1, folded into batched layers.

    Queries take rows [N, D], one row (N = 1), or an `Evidence`. NaN is not observed. They are about
    the normalised distribution, whatever the weights add up to.

    >>> from pc_core import Bernoulli, Product, Sum
    >>> high, low = (Product([Bernoulli(0, p), Bernoulli(1, p)]) for p in (0.9, 0.1))
    >>> Circuit(Sum([high, low])).log_prob([[1, 1], [1, None]]).exp().detach()
    tensor([0.4100, 0.5000])

    Args:
        root: a node of width 1. Its parameters are copied.
        shape: another shape in which rows may be given, such as an image's. Columns past the
            last variable are ignored.
        dtype: float32 or float64; by default float32, unless it cannot represent the parameters.
        column_names: one for each column. Data frames are then matched by name.
        metadata: anything that JSON can hold; it is saved and loaded with the circuit.

    Raises:
        ValueError: from a query, for wrong input or a structure that does not allow it.
    """

    categories: Tensor

    def __init__(
        self,
        root: Node,
        *,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        column_names: Sequence[str] | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        dtype = choose_parameter_dtype(root) if dtype is None else dtype
        _check_dtype(dtype)
        # Tensors made in inference mode cannot tell when they change.
        with torch.inference_mode(False):
            self._layers, categories = fold(root, dtype)
            self.shape = tuple(shape or [len(categories)])
            if not len(categories) <= math.prod(self.shape) <= MAX_VARIABLES:
                raise ValueError(f"the shape {self.shape} does not hold {len(categories)} columns")
            categories += [UNUSED] * (math.prod(self.shape) - len(categories))
            self.register_buffer("categories", torch.tensor(categories), persistent=False)
        self.layers = nn.ModuleList(self._layers)
        self.metadata = dict(metadata or {})
        self._state: _State | None = None
        self.column_names = column_names

    @property
    def column_names(self) -> tuple[str, ...] | None:
        """The names of the columns, in the order of results; None if they have none."""
        return self._column_names

    @column_names.setter
    def column_names(self, names: Sequence[str] | None) -> None:
        if names is not None and (isinstance(names, str) or len(names) != len(self.categories)):
            raise ValueError(f"column_names must have {len(self.categories)} names, not {names!r}")
        self._column_names = None if names is None else tuple(map(str, names))
        self._state = None

    @property
    def columns(self) -> Columns:
        """The reader that checks rows and evidence against this circuit's columns."""
        return Columns(self.categories, self.shape, self.column_names)

    @property
    def root(self) -> Node:
        """The circuit as nodes, with a copy of its present parameters."""
        self._current()
        return unfold(self._layers, copy=True)

    @functools.cached_property
    def _structure(self) -> properties.Structure:
        return properties.Structure(unfold(self._layers, copy=False))

    @property
    def is_smooth(self) -> bool:
        """Whether the children of each sum have the same variables."""
        return self._structure.smooth

    @property
    def is_decomposable(self) -> bool:
        """Whether the children of each product share no variable."""
        return self._structure.decomposable

    @property
    def is_structured_decomposable(self) -> bool:
        """Whether all products split their variables along one tree."""
        return self._structure.structured

    @property
    def is_deterministic(self) -> bool:
        """Whether at most one input of each sum is nonzero on any complete row; conservative."""
        return self._current().deterministic

    @property
    def is_monotone(self) -> bool:
        """Whether no weight is negative."""
        return not self._current().engine.signed

    @property
    def log_partition(self) -> float:
        """The logarithm of the circuit's total, by which its probabilities are divided."""
        return float(self._tractable("a total").log_partition.real)

    def require(self, query: str, *properties: str) -> None:
        """Raise, naming `query`, unless the circuit has the properties, such as "smooth"."""
        for name in properties:
            if not getattr(self, f"is_{name.replace('-', '_')}"):
                raise ValueError(f"{query} needs a circuit that is {name}, and this one is not")

    def is_compatible(self, other: "Circuit") -> bool:
        """Whether both split their common variables along one tree; conservative."""
        names = {self.column_names, other.column_names} - {None}
        return len(names) < 2 and self._structure.compatible(other._structure)

    def forward(self, x: Any) -> Tensor:
        return self.log_prob(x)

    def log_prob(self, x: Any, given: Any = None) -> Tensor:
        """Return log p(x) or log p(x | given) for each row, with what is missing summed out.

        An impossible `x` gives -inf. The result has a gradient for the parameters, and without
        `given` for continuous values.
        """
        state = self._tractable("a probability")
        batch = state.columns.read(x)
        if given is None:
            condition, below = state.columns.nothing(), state.log_partition
        else:
            condition = state.columns.read(given)
            if batch.values.requires_grad or condition.values.requires_grad:
                raise ValueError("with `given`, rows have no gradient; subtract two log_probs")
            batch, below = state.columns.both(batch, condition), state.engine.run(condition)
            queries.require_possible(below)
        logs = state.engine.run(batch) - below
        if logs.is_complex() and (negative := (_signs(logs) < 0).nonzero()).numel():
            raise ValueError(f"row {int(negative[0])} has a negative value; use `evaluate`")
        return self._with_gradient(logs.real, state, [batch, condition], x, given)

    def evaluate(self, x: Any) -> SignedLog:
        """Return the circuit's own value, unnormalised, as a sign and the logarithm of its size.

        Complete rows need no structure.
        """
        state = self._current()
        batch = state.columns.read(x)
        hidden = ~batch.exact & (state.columns.categories >= 0)
        if hidden.any():
            self._tractable("summing variables out")
        logs = state.engine.run(batch)
        sign = _signs(logs).to(state.engine.dtype)
        return SignedLog(sign, self._with_gradient(logs.real, state, [batch], x))

    def marginals(self, x: Any = None, variables: Sequence[int] | None = None) -> Tensor:
        """Return p(variable = category | row) as [N, D, C], for all variables or those given.

        C is the most categories among them. Entries for categories that a variable lacks are 0,
        and so are all those of a continuous variable.
        """
        state, batch = self._conditioned(x, "a marginal")
        count = len(self.categories)
        chosen = as_tensor(range(count) if variables is None else variables, "variables").flatten()
        if chosen.is_floating_point() or ((chosen < 0) | (chosen >= count)).any():
            raise ValueError(f"variables must be one or more column numbers from 0 to {count - 1}")
        chosen = chosen.long().to(self.categories.device)
        if not state.columns.discrete[chosen].any():
            raise ValueError("marginals are for discrete variables; use `moments` for the others")
        result = queries.marginals(state.engine, state.columns, batch, chosen)
        return self.guard_result(result, "`marginals`", x)

    def moments(self, x: Any = None) -> queries.Moments:
        """Return the `mean` and `variance` [N, D] of each variable given each row."""
        state, batch = self._conditioned(x, "a posterior moment")
        moments = queries.moments(state.engine, state.columns, batch)
        return queries.Moments(*(self.guard_result(part, "`moments`", x) for part in moments))

    def impute(self, x: Any) -> Tensor:
        """Fill each gap by itself: with the likeliest category, or the mean if it is continuous."""
        state, batch = self._conditioned(x, "imputing")
        result = queries.impute(state.engine, state.columns, batch)
        if state.columns.discrete.all():
            return guard_evidence(result, "`impute`", x)
        return self.guard_result(result, "`impute`", x)

    def sample(self, n: int = 1, evidence: Any = None, seed: int | None = None) -> Tensor:
        """Return `n` rows [n, D] drawn given one row of `evidence`; for M rows, [M, n, D]."""
        state, batch = self._conditioned(evidence, "sampling", monotone=True)
        n = validate_integer("n", n, 0)
        generator = make_generator(seed, state.engine.device)
        drawn = queries.complete(state.engine, state.columns, batch, generator, n)
        drawn = drawn if len(batch) == 1 else drawn.view(len(batch), n, len(self.categories))
        return guard_evidence(drawn, "`sample`", evidence)

    def map(self, x: Any = None, approximate: bool = False) -> Tensor:
        """Return the likeliest completion [N, D] of each row.

        It is exact, and needs a deterministic circuit. With `approximate`, any circuit gives the
        completion by max-product, which is likeliest together with the sums' choices.
        """
        state, batch = self._conditioned(x, "MAP", monotone=True)
        if not approximate and not state.deterministic:
            raise ValueError(
                "exact MAP needs a deterministic circuit; `approximate=True` gives max-product"
            )
        result = queries.complete(state.engine, state.columns, batch, None)
        return guard_evidence(result, "`map`", x)

    def flows(self, x: Any) -> tuple[Node, dict[Node, np.ndarray]]:
        """Return a `root` and, for each of its sums, the rows expected along each weight."""
        state, batch = self._conditioned(x, "a flow", monotone=True)
        nodes = numbered_nodes(self._layers, copy=True)
        return nodes[-1], {
            nodes[layer.first + fold]: own
            for layer, found in queries.edge_flows(state.engine, batch).items()
            for fold, own in enumerate(found.cpu().numpy())
        }

    def guard_result(self, result: Tensor, query: str, *evidence: Any) -> Tensor:
        """Return `result`, such that backpropagation to the parameters or `evidence` raises."""
        inputs = [list_input_tensors(x) for x in evidence]
        return guard_gradient(result, query, inputs, self._current().engine.parameters())

    def fit(self, train: Any, valid: Any = None, **options: Any) -> list[float]:
        """Fit the parameters in place; `fitting.Options` lists the options.

        Returns:
            The log-likelihood a row for each epoch: of `valid` or the rows held out in its place,
            or else of the batches as met.
        """
        settings = fitting.Options(**options)
        state, data = self._prepare_training(train, "fitting")
        try:
            return fitting.fit(state.engine, state.columns, data, valid, settings)
        finally:
            self._state = None

    def distill(
        self,
        train: Any,
        teacher: distillation.Teacher,
        *,
        smoothing: float = fitting.Options.smoothing,
        seed: int = 0,
        progress: bool = True,
    ) -> None:
        """Start the parameters from a teacher's features; `fit` then improves them.

        Each product of K units is a latent variable. The features of its variables are clustered
        into K groups, and the parameters are estimated as if each row's group had been observed.
        Its variables are those of its own leaves or, if it has none, all those under it.

        Args:
            teacher: features [N, D, F] for each column, which are averaged over a product's
                variables; or [N, F] for all products alike; or a function from a list of variables
                to features [N, F], or to None to leave that latent variable unobserved.
        """
        state, data = self._prepare_training(train, "distilling")
        try:
            distillation.distill(
                state.engine, state.columns, data, teacher, smoothing, seed, progress
            )
        finally:
            self._state = None

    def save(self, folder: str | Path, *, kind: str = "circuit") -> None:
        """Write `config.json` and the weights into `folder`, atomically.

        Args:
            kind: for the models that are made of one circuit.
        """
        self._current()
        groups, tensors = saving.to_saved(self._layers)
        config = {"kind": kind, "shape": self.shape, "metadata": self.metadata}
        if self.column_names is not None:
            config["column_names"] = self.column_names
        save_model(folder, {**config, "groups": groups}, tensors)

    @staticmethod
    def load(
        source: str | Path, device: str | torch.device | None = None, *, kind: str = "circuit"
    ) -> "Circuit":
        """Load from a folder or a hub id, by default onto CUDA if any."""
        config, tensors = load_model(source)
        try:
            if config.get("kind") != kind:
                raise ValueError("its config.json describes another kind of model")
            root = saving.from_saved(config["groups"], tensors)
            dtype = next(t.dtype for t in tensors.values() if t.is_floating_point())
            circuit = Circuit(root, shape=config["shape"], dtype=dtype, metadata=config["metadata"])
            circuit.column_names = config.get("column_names")
        except (ValueError, LookupError, TypeError, StopIteration) as error:
            raise ValueError(f"{source} does not hold a usable circuit: {error}") from error
        return circuit.to(choose_device(device))

    def summary(self) -> str:
        """Return the variables, properties and sizes, in a few lines."""
        columns = Counter(self.categories[self.categories >= 0].tolist())
        kinds = [
            f"{count:,} continuous" if size == CONTINUOUS else f"{count:,} with {size} categories"
            for size, count in sorted(columns.items())
        ]
        holds = {
            "smooth": self.is_smooth,
            "decomposable": self.is_decomposable,
            "structured-decomposable": self.is_structured_decomposable,
            "deterministic": self.is_deterministic,
            "signed": not self.is_monotone,
        }
        lines = [
            repr(self),
            f"variables: {', '.join(kinds)}",
            f"properties: {', '.join(name for name in holds if holds[name]) or 'none'}",
            f"{'kind':<18}{'layers':>8}{'nodes':>10}{'units':>12}{'parameters':>14}",
        ]
        for kind in sorted({layer.node_type.kind for layer in self._layers}):
            layers = [layer for layer in self._layers if layer.node_type.kind == kind]
            nodes, units = sum(x.folds for x in layers), sum(x.folds * x.width for x in layers)
            sizes = f"{len(layers):>8,}{nodes:>10,}{units:>12,}{_parameter_count(layers):>14,}"
            lines.append(f"{kind.replace('_', ' '):<18}{sizes}")
        return "\n".join(lines)

    def draw(self, path: str | Path | None = None) -> str:
        """Return a picture of a small circuit as SVG, and write it to `path` if given."""
        if path is not None and Path(path).suffix.lower() != ".svg":
            raise ValueError(f"a drawing is SVG, so its name must end in .svg: {path}")
        svg = drawing.to_svg(unfold(self._layers, copy=False))
        if path is not None:
            write_atomically(Path(path), svg.encode())
        return svg

    def __repr__(self) -> str:
        parameter = next(self.parameters())
        return (
            f"Circuit({len(self.categories):,} columns, {_parameter_count(self._layers):,} "
            f"parameters, {str(parameter.dtype).removeprefix('torch.')}, {parameter.device})"
        )

    def _current(self) -> "_State":
        """Return what is derived from the parameters, made anew if they have changed."""
        state = self._state
        if state is None or state.engine.versions != state.engine.present_versions():
            state = self._state = _State(self, None if state is None else state.engine)
        return state

    def _tractable(self, query: str) -> "_State":
        self.require(query, "decomposable", "smooth")
        return self._current()

    def _prepare_training(self, train: Any, query: str) -> tuple["_State", Batch]:
        """Read `train`, and adopt its column names and the precision that it needs."""
        state = self._tractable(query)
        data = fitting.training_rows(state.columns, train)
        if self.column_names is None and (names := get_column_names(train)):
            self.column_names = names
        if state.engine.dtype == torch.float32 and rows_need_float64(data.values, self.categories):
            with torch.inference_mode(False):
                self.double()
        return self._current(), data

    def _conditioned(self, x: Any, query: str, monotone: bool = False) -> tuple["_State", Batch]:
        state = self._tractable(query)
        if monotone and state.engine.signed:
            raise ValueError(f"{query} needs a monotone circuit, and this one has negative weights")
        return state, state.columns.nothing() if x is None else state.columns.read(x)

    def _with_gradient(
        self, logs: Tensor, state: "_State", terms: list[Batch], x: Any, given: Any = None
    ) -> Tensor:
        logs = logs.to(state.engine.dtype)
        if not torch.is_grad_enabled():
            return logs
        parameters = state.engine.parameters()
        values = terms[0].values
        inputs = list_input_tensors(x)
        if values.requires_grad and (state.columns.categories == CONTINUOUS).any():
            inputs = list_input_tensors(replace(x, values=None)) if isinstance(x, Evidence) else []
        attached = LogLikelihood.apply(logs, state.engine, terms, values, *parameters)
        description = "a likelihood for discrete values, `soft`, `noise`, bounds or `given`"
        return guard_gradient(attached, description, inputs + list_input_tensors(given))


class _State:
    """What a circuit derives from its parameters."""

    def __init__(self, circuit: Circuit, engine: Engine | None) -> None:
        parameter = next(circuit.parameters())
        _check_dtype(parameter.dtype)
        if engine is None or engine.has_moved() or engine.dtype != parameter.dtype:
            engine = Engine(circuit._layers, parameter.device, parameter.dtype)
        self.engine, self.columns = engine, circuit.columns
        engine.refresh()

    @functools.cached_property
    def log_partition(self) -> Tensor:
        total = self.engine.run(self.columns.nothing(), precise=True)
        if not (total.real.isfinite() & (_signs(total) > 0)):
            raise ValueError("the circuit's total is not positive, so it is not a distribution")
        return total

    @functools.cached_property
    def deterministic(self) -> bool:
        return properties.deterministic(unfold(self.engine.layers, copy=False))


def _check_dtype(dtype: torch.dtype) -> None:
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"a circuit computes in float32 or float64, not {dtype}")


def _signs(logs: Tensor) -> Tensor:
    signs = logs.imag.cos().sign() if logs.is_complex() else torch.ones_like(logs)
    return signs * (logs.real > -math.inf)


def _parameter_count(layers: list[Layer]) -> int:
    return sum(array.numel() for layer in layers for array in layer.arrays().values())

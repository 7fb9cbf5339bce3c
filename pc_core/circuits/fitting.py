"""Fitting a circuit: epochs, a falling step size, and early stopping."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pc_core.circuits.adam import Adam, Objective
from pc_core.circuits.em import EM, lacking_em
from pc_core.circuits.engine import Engine
from pc_core.circuits.evidence import Batch, Columns, Evidence
from pc_core.circuits.regularization import (
    is_significant_gain,
    list_gaussian_smoothings,
    split_validation_rows,
)
from pc_core.circuits.sharing import SharedObjective, start_alike
from pc_core.epochs import run_epochs
from pc_core.processes import Processes, together

_DEFAULT_EPOCHS = 50
_DEFAULT_STEP_SIZES = {"em": 0.6, "adam": 0.01}


@dataclass(frozen=True)
class Options:
    """The options of `Circuit.fit`.

    Attributes:
        method: "em", or "adam" for gradient descent; by default EM if the leaves have it.
        epochs: the most passes over the rows. None is 50 with a guard against overfitting, unless
            `batch_size` is None: without `valid`, some rows are held out for early stopping.
        batch_size: the rows in a step. With None, or all of them, EM is plain full-batch EM.
        step_size: at first, a batch's share of EM's running counts, or Adam's learning rate,
            which is scaled up for the logarithms of weights. It falls along a cosine over the
            epochs, and also halves after each epoch that gains under `tolerance` nats a row.
        patience: stop after this many such epochs in a row. With `valid`, the best is kept.
        smoothing: the pseudocount that EM adds to each discrete distribution as a whole.
        range_smoothing: for ordered categories, such as pixels: the pseudocount that EM adds
            inside each range of neighbouring categories; see `Ranges`.
        gaussian_smoothing: the rows of its columns' own mean and variance that EM adds to each
            Gaussian. None is 0, or under that guard the best of a few on the validation rows.
        distributed: share each batch among the processes of `accelerate launch`. All must make
            this call, with the same rows.
    """

    method: str | None = None
    epochs: int | None = None
    batch_size: int | None = 256
    step_size: float | None = None
    smoothing: float = 1.0
    range_smoothing: float = 0.0
    gaussian_smoothing: float | None = None
    tolerance: float = 1e-3
    patience: int = 3
    seed: int | None = 0
    progress: bool = True
    distributed: bool = False

    def __post_init__(self) -> None:
        if self.method not in (None, *_DEFAULT_STEP_SIZES):
            raise ValueError(f'method must be "em" or "adam", not {self.method!r}')
        if self.step_size is not None and not 0 < self.step_size <= 1:
            raise ValueError("step_size must be above 0 and at most 1")
        smoothings = self.smoothing, self.range_smoothing, self.gaussian_smoothing or 0
        if not all(0 <= value < math.inf for value in smoothings) or self.patience < 1:
            raise ValueError("smoothing must be at least 0, and patience at least 1")


def training_rows(columns: Columns, rows: Any) -> Batch:
    if isinstance(rows, Evidence):
        raise ValueError("a circuit is fitted to plain rows, with NaN where a value is missing")
    batch = columns.read(rows)
    if not len(batch):
        raise ValueError("there are no rows to fit or to validate on")
    return Batch(batch.values.detach())


def fit(
    engine: Engine,
    columns: Columns,
    data: Batch,
    valid: Any,
    options: Options,
    objective: Objective | None = None,
) -> list[float]:
    """`objective` replaces the circuit's own likelihood, and is fitted by Adam."""
    with together(options.distributed) as processes:
        held_out = None if valid is None else training_rows(columns, valid)
        if processes.size > 1:
            start_alike(processes, engine, data, held_out, options)
        trainer = _Trainer(engine, columns, options, objective, processes)
        if options.epochs is not None or options.batch_size is None:
            return trainer.run_epochs(data, held_out, options.gaussian_smoothing or 0.0)
        return trainer.fit_regularized(data, held_out)


class _Trainer:
    """Runs the epochs of one call of `fit`."""

    def __init__(
        self,
        engine: Engine,
        columns: Columns,
        options: Options,
        objective: Objective | None,
        processes: Processes,
    ) -> None:
        self.engine = engine
        self.columns = columns
        self.options = options
        self.processes = processes
        self.method = options.method or ("adam" if objective or lacking_em(engine) else "em")
        self.likelihood = objective or Objective(engine, columns)
        if processes.size > 1:
            self.likelihood = SharedObjective(self.likelihood, processes)
        self._learner: EM | Adam | None = None

    def fit_regularized(self, data: Batch, held_out: Batch | None) -> list[float]:
        """Choose the epoch and the Gaussian smoothing on `held_out`, or on a split of `data`."""
        train = data
        if held_out is None:
            train, held_out = split_validation_rows(self.engine.layers, data)
        smoothing = self.options.gaussian_smoothing
        if held_out is not None and self.method == "em" and smoothing is None:
            history, smoothing = self._search_smoothing(train, held_out)
        else:
            history = self.run_epochs(train, held_out, smoothing or 0.0)
        if train is not data:
            self._learn_all_rows(data, smoothing or 0.0)
        return history

    def _search_smoothing(self, train: Batch, held_out: Batch) -> tuple[list[float], float]:
        """Weaken the Gaussian smoothing while that gains; return the best history and value."""
        smoothing, *weaker_smoothings = list_gaussian_smoothings(self.engine.layers, train)
        initial_parameters = self._copy_parameters() if weaker_smoothings else []
        history = self.run_epochs(train, held_out, smoothing)
        for candidate in weaker_smoothings:
            baseline = self.likelihood.log_probs(held_out)
            best_parameters = self._copy_parameters()
            try:
                self._load_parameters(initial_parameters)
                candidate_history = self.run_epochs(train, held_out, candidate)
                if not is_significant_gain(self.likelihood.log_probs(held_out), baseline):
                    break
                best_parameters = []
            finally:
                self._load_parameters(best_parameters)
            history = candidate_history
            smoothing = candidate
        return history, smoothing

    def run_epochs(self, data: Batch, held_out: Batch | None, smoothing: float) -> list[float]:
        """Fit `data` with that Gaussian `smoothing`, keep the best epoch, and return the scores."""
        options = self.options
        rate = options.step_size or _DEFAULT_STEP_SIZES[self.method]
        self._learner = None  # frees the previous run's counts
        learner = self._learner = self._create_learner(data, rate, smoothing)
        epochs = _DEFAULT_EPOCHS if options.epochs is None else options.epochs
        batch_size = len(data) if options.batch_size is None else options.batch_size
        steps = itertools.count()

        def step(rows: Tensor) -> float:
            done = next(steps) / (epochs * math.ceil(len(data) / batch_size))
            learner.rate = rate * math.cos(done * math.pi / 2) ** 2
            return learner.step(data[rows])

        def score(total: float) -> float:
            if held_out is None:
                return total / len(data)
            return float(self.likelihood.log_probs(held_out).mean())

        history: list[float] = []
        best_parameters: list[Tensor] = []
        stalled = 0
        try:
            for epoch in run_epochs(
                step,
                score,
                rows=len(data),
                epochs=epochs,
                batch_size=batch_size,
                seed=options.seed,
                device=self.engine.device,
                progress=options.progress,
                processes=self.processes,
            ):
                history.append(epoch.score)
                if held_out is not None and epoch.gain > 0:
                    best_parameters.clear()
                    best_parameters += self._copy_parameters()
                stalled = 0 if epoch.gain >= options.tolerance else stalled + 1
                if stalled == options.patience:
                    break
                if stalled:
                    rate /= 2
        finally:
            self._load_parameters(best_parameters)
        return history

    def _learn_all_rows(self, data: Batch, smoothing: float) -> None:
        """Take one step on all of `data`, so that the rows split off for validation count too."""
        if self.method == "em":
            self._learner = None
            self._learner = self._create_learner(data, 1.0, smoothing)
        assert self._learner is not None
        self._learner.step(data)

    def _create_learner(self, data: Batch, rate: float, gaussian_smoothing: float) -> EM | Adam:
        if self.method == "adam":
            return Adam(self.likelihood, data, rate)
        return EM(
            self.engine,
            self.columns,
            data,
            rate,
            self.options.smoothing,
            self.options.range_smoothing,
            self.processes,
            gaussian_smoothing,
        )

    def _copy_parameters(self) -> list[Tensor]:
        return [parameter.detach().clone() for parameter in self.engine.parameters()]

    @torch.no_grad()
    def _load_parameters(self, saved: list[Tensor]) -> None:
        if saved:
            for parameter, value in zip(self.engine.parameters(), saved, strict=True):
                parameter.copy_(value)
            self.engine.refresh()

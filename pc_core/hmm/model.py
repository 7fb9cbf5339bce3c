"""The hidden Markov model and its queries."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pc_core.checks import validate_integer
from pc_core.circuits.circuit import Circuit
from pc_core.circuits.folding import check_parameters
from pc_core.circuits.nodes import Node, Product, Sum, Table
from pc_core.devices import choose_device, fast_dtype
from pc_core.epochs import run_epochs
from pc_core.files import interpreting, load_model, require_recorded, save_model
from pc_core.hmm import passes
from pc_core.hmm.em import StepwiseEM
from pc_core.hmm.parameters import checked, from_saved, to_saved
from pc_core.matrices import Matrix, SparseRankOne, lower_bound, matmul
from pc_core.processes import together
from pc_core.random import draw, make_generator
from pc_core.sequences import MISSING, Sequences
from pc_core.stepwise import RunningCounts

MAX_RANDOM_ENTRIES = 2**33
_GROUP_ROWS = 512
# The beliefs at one position: what a core's cache holds, and far more on a GPU.
_GROUP_ENTRIES = {True: 2**17, False: 2**22}
_CHUNK_ENTRIES = 2**22


class BestPath(NamedTuple):
    states: Tensor
    log_prob: Tensor


class HMM:
    """A hidden Markov model over tokens, computed on the device of its tensors.

        p(x) = sum over z of initial[z1] emission[z1, x1] transition[z1, z2] emission[z2, x2] ...

    Queries take a matrix [N, T] of tokens with optional `lengths`, a list of N sequences, or one
    sequence (N = 1). A token of -1 or NaN is not observed.

    >>> hmm = HMM([1.0, 0.0], [[0.5, 0.5], [0.0, 1.0]], [[0.9, 0.1], [0.2, 0.8]])
    >>> hmm.log_prob([[0], [-1, 1]]).exp()
    tensor([0.9000, 0.4500])

    Args:
        initial: probabilities [H].
        transition: probabilities [H, H], dense or `SparseRankOne`.
        emission: probabilities [H, V], dense or `SparseRankOne`.
        metadata: anything that JSON can hold; it is saved and loaded with the model.

    Raises:
        ValueError: if the shapes disagree, or a row is not a distribution.
    """

    def __init__(
        self, initial: Any, transition: Any, emission: Any, metadata: dict[str, Any] | None = None
    ) -> None:
        self.initial, self.transition, self.emission = checked(initial, transition, emission)
        self.states, self.vocab_size = self.emission.shape
        self.device, self.dtype = self.initial.device, self.initial.dtype
        self.metadata = dict(metadata or {})

    def __repr__(self) -> str:
        form = "sparse" if isinstance(self.emission, SparseRankOne) else "dense"
        return f"HMM(states={self.states}, vocab_size={self.vocab_size}, {form}, {self.device})"

    @classmethod
    def random(
        cls,
        states: int,
        vocab_size: int,
        seed: int | None = None,
        device: str | torch.device | None = None,
    ) -> "HMM":
        """Return a dense model with random parameters, to start `fit` from."""
        states, vocab_size = (
            validate_integer("states", states, 1),
            validate_integer("vocab_size", vocab_size, 1),
        )
        if (size := states * (states + vocab_size)) > MAX_RANDOM_ENTRIES:
            raise ValueError(
                f"the HMM would have {size:,} numbers; the limit is {MAX_RANDOM_ENTRIES:,}"
            )
        generator = make_generator(seed, torch.device("cpu"))
        shapes = (states,), (states, states), (vocab_size, states)
        initial, transition, by_token = (torch.randn(s, generator=generator).exp_() for s in shapes)
        transition /= transition.sum(1, keepdim=True)
        hmm = cls(initial / initial.sum(), transition, by_token.div_(by_token.sum(0)).T)
        return hmm.to(choose_device(device))

    def to(
        self, device: str | torch.device | None = None, dtype: torch.dtype | None = None
    ) -> "HMM":
        """Return the model on another device or in another precision."""
        device = self.device if device is None else torch.empty(0, device=device).device
        if device == self.device and dtype in (None, self.dtype):
            return self
        initial, transition, emission = (
            part.to(device=device, dtype=dtype)
            for part in (self.initial, self.transition, self.emission)
        )
        return HMM(initial, transition, emission, self.metadata)

    def log_prob(self, tokens: Any, lengths: Any = None) -> Tensor:
        """Return the log-likelihood [N] of each sequence; -inf if it is impossible."""
        return self._infer(self._read(tokens, lengths))

    def filter(self, tokens: Any, lengths: Any = None) -> Tensor:
        """Return p(state t | tokens up to t) as [N, T, H], with zeros past each length."""
        return self._beliefs(self._read(tokens, lengths), smooth=False)

    def smooth(self, tokens: Any, lengths: Any = None) -> Tensor:
        """Return p(state t | all tokens) as [N, T, H], with zeros past each length."""
        return self._beliefs(self._read_paths(tokens, lengths), smooth=True)

    def viterbi(self, tokens: Any, lengths: Any = None) -> BestPath:
        """Return the likeliest states [N, T], -1 past each length, and log p(states, tokens)."""
        data = self._read_paths(tokens, lengths)
        best = BestPath(torch.full_like(data.tokens, -1), self.initial.new_zeros(len(data)))
        transition = self.transition.to_dense()
        for rows, columns in data.packed(self._group_rows):
            best.states[rows, : len(columns)], best.log_prob[rows] = passes.viterbi(
                self.initial, transition, self._likelihoods(columns)
            )
        _require_possible(best.log_prob)
        return best

    def advance(self, beliefs: Tensor, tokens: Tensor) -> Tensor:
        """Take beliefs [N, H] about the states that emit `tokens` to beliefs about the next ones.

        A token that the model holds impossible is treated as not observed.
        """
        return self.advance_by_likelihoods(beliefs, self.emission.T[tokens])

    def advance_by_likelihoods(self, beliefs: Tensor, likelihoods: Tensor) -> Tensor:
        """Like `advance`, given the probability [N, H] that each state emits the observed token."""
        joint = beliefs * likelihoods
        evidence = joint.sum(1, keepdim=True)
        return matmul((joint / evidence).where(evidence > 0, beliefs), self.transition)

    def sample(self, n: int, length: int, seed: int | None = None) -> Tensor:
        """Return `n` sequences of `length` tokens."""
        if n < 1 or length < 1:
            raise ValueError("n and length must be at least 1")
        generator = make_generator(seed, self.device)
        states = [draw(self.initial[None], generator, n)[0]]
        for _ in range(length - 1):
            states.append(_draw_from_rows(self.transition, states[-1], generator))
        path = torch.stack(states, 1)
        return _draw_from_rows(self.emission, path.flatten(), generator).view_as(path)

    def fit(
        self,
        train: Any,
        valid: Any = None,
        *,
        epochs: int = 20,
        batch_size: int = 256,
        smoothing: float = 0.01,
        tolerance: float = 1e-4,
        exact: bool = False,
        seed: int = 0,
        progress: bool = True,
        distributed: bool = False,
    ) -> list[float]:
        """Fit in place by stepwise EM; the parameters become dense.

        Args:
            valid: sequences to stop early on, when an epoch gains under `tolerance` nats a token.
                The best epoch is kept.
            batch_size: sequences in a step. With all of them, this is plain EM.
            smoothing: the pseudocount added to each distribution as a whole.
            exact: never multiply in bfloat16, as float32 models of 256 states or more otherwise do
                where the hardware has it.
            distributed: share each batch among the processes of `accelerate launch`. All must
                make this call, with the same sequences.

        Returns:
            The log-likelihood a token for each epoch: of `valid`, or else of the batches as met.
        """
        with together(distributed) as processes:
            data = self._read(train, None)
            held_out = None if valid is None else self._read(valid, None)
            if data.observed == 0 or (held_out is not None and held_out.observed == 0):
                raise ValueError("there are no observed tokens to fit or to validate on")
            data.require_transitions("train")
            if held_out is not None:
                held_out.require_transitions("valid")
            if batch_size < 1 or smoothing < 0:
                raise ValueError("batch_size must be at least 1, and smoothing at least 0")
            em = self._start_em(data, batch_size, smoothing, exact)
            processes.require_same(
                model=[self.states, self.vocab_size, self.dtype, self.device.type],
                training_rows=[data.tokens, data.lengths],
                validation_rows=None if held_out is None else [held_out.tokens, held_out.lengths],
                options=[epochs, batch_size, smoothing, tolerance, exact],
            )
            processes.copy_first(em.counts.sums.values())
            em.processes = processes
            history: list[float] = []
            best = latest = self

            def score(total: float) -> float:
                nonlocal latest
                if held_out is None:
                    return total / data.observed
                latest = HMM(*em.dense_parameters())
                own = float(latest._infer(processes.share(held_out)).sum())
                return processes.sum(number=own) / held_out.observed

            for epoch in run_epochs(
                lambda rows: em.step(data[rows]),
                score,
                rows=len(data),
                epochs=epochs,
                batch_size=batch_size,
                seed=seed,
                device=self.device,
                progress=progress,
                processes=processes,
            ):
                history.append(epoch.score)
                best = latest if epoch.gain > 0 else best
                if held_out is not None and epoch.gain < tolerance:
                    break
        best = HMM(*em.dense_parameters()) if held_out is None else best
        self.initial, self.transition, self.emission = best.initial, best.transition, best.emission
        return history

    def prune(self, transitions: int, emissions: int) -> "HMM":
        """Return a sparse model that keeps that many of the most used entries of each matrix."""
        if transitions < 0 or emissions < 0:
            raise ValueError("the numbers of entries must be at least 0")
        usage = self._occupancy()[:, None]

        def pruned(matrix: Matrix, entries: int) -> SparseRankOne:
            prior = self.initial.new_full((matrix.shape[1],), 1e-9 / self.states / matrix.shape[1])
            return SparseRankOne.from_counts(matrix.to_dense() * usage, entries, prior)

        transition = pruned(self.transition, transitions)
        return HMM(self.initial, transition, pruned(self.emission, emissions), self.metadata)

    def to_circuit(self, length: int) -> Circuit:
        """Return the distribution over `length` tokens, with dense parameters for each position."""
        if length < 1:
            raise ValueError("length must be at least 1")
        check_parameters(length * self.states * (self.states + self.vocab_size))
        emission = Table(0, self.emission.to_dense())
        node: Node = Table.restored(self.states, (), (length - 1,), emission.arrays)
        transition = Sum([node], self.transition.to_dense())
        for position in reversed(range(length - 1)):
            token = Table.restored(self.states, (), (position,), emission.arrays)
            node = Product([token, Sum.restored(self.states, (node,), (), transition.arrays)])
        root = Sum([node], self.initial)
        return Circuit(root, dtype=self.dtype, metadata=self.metadata).to(self.device)

    def save(self, folder: str | Path) -> None:
        """Write `config.json` and the weights into `folder`, atomically."""
        config = {"kind": "hmm", "states": self.states, "vocab_size": self.vocab_size}
        tensors = to_saved(self.initial, self.transition, self.emission)
        save_model(folder, {**config, "metadata": self.metadata}, tensors)

    @classmethod
    def load(cls, source: str | Path, device: str | torch.device | None = None) -> "HMM":
        """Load ours or Ctrl-G's, from a folder or a hub id, by default onto CUDA if any."""
        config, tensors = load_model(source)
        with interpreting(source, "HMM"):
            hmm = cls(*from_saved(config, tensors))
            states = hmm.states
            require_recorded(config, states=states, hidden_states=states, vocab_size=hmm.vocab_size)
        return hmm.to(choose_device(device))

    @property
    def _group_rows(self) -> int:
        return max(_GROUP_ROWS, _GROUP_ENTRIES[self.device.type == "cpu"] // self.states)

    def _read(self, tokens: Any, lengths: Any) -> Sequences:
        return Sequences.of(tokens, lengths, self.vocab_size, self.device)

    def _read_paths(self, tokens: Any, lengths: Any) -> Sequences:
        """Read tokens to decode. For a column vector, the result would resemble one path."""
        data = self._read(tokens, lengths)
        if lengths is None and not isinstance(tokens, list | tuple):
            data.require_transitions("tokens")
        return data

    def _likelihoods(self, columns: list[Tensor]) -> Iterator[Tensor]:
        for tokens in columns:
            yield self.emission.T[tokens.clamp(min=0)].masked_fill_(tokens[:, None] == MISSING, 1)

    def _beliefs(self, data: Sequences, smooth: bool) -> Tensor:
        beliefs = self.initial.new_zeros(*data.tokens.shape, self.states)
        _require_possible(self._infer(data, beliefs, smooth))
        return beliefs

    def _infer(
        self, data: Sequences, beliefs: Tensor | None = None, smooth: bool = False
    ) -> Tensor:
        """Return the log-likelihoods, and fill `beliefs` if given."""
        evidence = self.initial.new_zeros(data.tokens.shape)
        doubtful = torch.zeros_like(data.lengths, dtype=torch.bool)
        floor = torch.finfo(self.dtype).tiny ** 0.5
        # Where any state can follow any other, a belief that underflows is never missed.
        forgiving = lower_bound(self.transition) > floor
        for rows, columns in data.packed(self._group_rows):
            predicted, filtered = [], []
            steps = passes.forward(self.initial, self.transition, self._likelihoods(columns))
            for t, step in enumerate(steps):
                live = rows[: len(step.evidence)]
                evidence[live, t] = step.evidence.log()
                if not forgiving:
                    doubtful[live] |= ((step.filtered > 0) & (step.filtered < floor)).any(1)
                if smooth:
                    predicted.append(step.predicted)
                    filtered.append(step.filtered)
                elif beliefs is not None:
                    beliefs[live, t] = step.filtered
            if beliefs is not None:
                for t, posterior, _ in passes.backward(
                    self.transition, predicted, filtered, self.dtype
                ):
                    beliefs[rows[: len(posterior)], t] = posterior / posterior.sum(1, keepdim=True)
        again = (doubtful | (evidence.exp() < floor).any(1)).nonzero()[:, 0]
        for rows, columns in data[again].packed(self._group_rows):
            self._infer_in_logs(again[rows], columns, evidence, beliefs, smooth)
        return evidence.sum(1)

    def _infer_in_logs(
        self,
        rows: Tensor,
        columns: list[Tensor],
        evidence: Tensor,
        beliefs: Tensor | None,
        smooth: bool,
    ) -> None:
        transition = self.transition.to_dense()
        kept = []
        steps = passes.log_forward(self.initial, transition, self._likelihoods(columns))
        for t, step in enumerate(steps):
            evidence[rows[: len(step.evidence)], t] = step.evidence
            if smooth:
                kept.append(step)
            elif beliefs is not None:
                beliefs[rows[: len(step.evidence)], t] = step.filtered.exp()
        if beliefs is not None:
            for t, posterior in passes.log_backward(transition, kept):
                beliefs[rows[: len(posterior)], t] = posterior

    def _occupancy(self, length: int = 64) -> Tensor:
        """Return how often each state is visited in a sequence of that length; never quite 0."""
        visits = [self.initial[None]]
        for _ in range(length - 1):
            visits.append(matmul(visits[-1], self.transition))
        return torch.cat(visits).mean(0) + 1e-3 / self.states

    def _start_em(
        self, data: Sequences, batch_size: int, smoothing: float, exact: bool
    ) -> StepwiseEM:
        """Count the present parameters as one batch already seen."""
        seen = max(1, data.observed * min(batch_size, len(data)) // len(data))
        visits = self._occupancy() * seen
        sums = {
            "initial": self.initial * min(batch_size, len(data)),
            "transition": self.transition.to_dense() * visits[:, None],
            "emission": self.emission.T.to_dense() * visits,
            "emitted": visits,
        }
        frequencies = torch.bincount(data.tokens.flatten() + 1, minlength=self.vocab_size + 1)[1:]
        unigram = frequencies.to(self.dtype) + 1
        rounded = not exact and self.dtype == torch.float32 and self.states >= 256
        return StepwiseEM(
            RunningCounts(sums, 1 / seen, seen, data.observed),
            unigram / unigram.sum(),
            smoothing,
            fast_dtype(self.device) if rounded else self.dtype,
        )


def _require_possible(log_probs: Tensor) -> None:
    impossible = log_probs.isneginf().nonzero()
    if len(impossible):
        raise ValueError(f"sequence {int(impossible[0])} has probability 0, so it has no posterior")


def _draw_from_rows(matrix: Matrix, rows: Tensor, generator: torch.Generator) -> Tensor:
    """Draw one column from each of the given rows; a row that repeats is read once."""
    distinct, slots, counts = rows.unique(return_inverse=True, return_counts=True)
    drawn = []
    size = max(1, _CHUNK_ENTRIES // max(matrix.shape[1], int(counts.max())))
    for chunk, wanted in zip(distinct.split(size), counts.split(size), strict=True):
        draws = draw(matrix[chunk], generator, int(wanted.max()))
        drawn.append(draws[torch.arange(draws.shape[1], device=rows.device) < wanted[:, None]])
    return torch.empty_like(rows).index_copy_(0, slots.argsort(stable=True), torch.cat(drawn))

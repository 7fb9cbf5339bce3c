"""Stepwise EM for hidden Markov models."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from pc_core.graphs import Graphs
from pc_core.hmm import passes
from pc_core.matrices import SparseRankOne, sum_rows
from pc_core.processes import ALONE, Processes
from pc_core.sequences import MISSING, Sequences
from pc_core.stepwise import RunningCounts

_GROUP_TOKENS = 2**14
_GPU_GROUP_TOKENS = 2**17
_MIN_GROUP_ROWS = 32


@dataclass
class StepwiseEM:
    """An HMM's expected counts, from which its parameters are read as they are needed.

    A step reads and writes only the emission counts of its batch's tokens, so its cost does not
    grow with the vocabulary.

    Attributes:
        counts: `initial` [H], `transition` [H, H], `emission` [V, H] and its sum `emitted` [H].
        unigram: the distribution [V] that emissions are smoothed towards.
        smoothing: the pseudocount added to each distribution as a whole.
        product_dtype: the precision of the three [H, H] products for each token.
        processes: each is given every batch whole, and counts its share of the rows.
    """

    counts: RunningCounts
    unigram: Tensor
    smoothing: float
    product_dtype: torch.dtype
    processes: Processes = ALONE
    _scratch: dict[str, Tensor] = field(default_factory=dict, repr=False)
    _graphs: Graphs = field(default_factory=lambda: Graphs(2), repr=False)

    @staticmethod
    def count_labelled(
        data: Sequences, labels: Tensor, states: int, vocab_size: int
    ) -> dict[str, Tensor]:
        """Return the counts of sequences whose states, `labels` [N, T], are known."""
        seen = data.tokens != MISSING
        pairs = seen[:, :-1] & seen[:, 1:]

        def tally(shape: tuple[int, ...], *indices: Tensor) -> Tensor:
            counts = torch.zeros(shape, device=labels.device)
            return counts.index_put_(indices, counts.new_ones(()), accumulate=True)

        return {
            "initial": tally((states,), labels[:, 0][seen[:, 0]]),
            "transition": tally((states, states), labels[:, :-1][pairs], labels[:, 1:][pairs]),
            "emission": tally((vocab_size, states), data.tokens[seen], labels[seen]),
            "emitted": tally((states,), labels[seen]),
        }

    def step(self, batch: Sequences, alternatives: Tensor | None = None) -> float:
        """Learn from `batch`, and return its log-likelihood before doing so.

        `alternatives` [N, T, K] are further draws of each token given those before it, or MISSING.
        They are counted like the token, given the past alone.
        """
        drawn = batch.tokens[..., None]
        if alternatives is not None:
            drawn = torch.cat([drawn, alternatives.to(drawn)], 2)
        # Row 0 of the batch's own small emission table is for MISSING.
        tokens, slots = torch.cat([drawn.new_tensor([MISSING]), drawn.flatten()]).unique(
            return_inverse=True
        )
        slots = self.processes.share(slots[1:].view_as(drawn))
        initial, transition = self._distribution("initial"), self._distribution("transition")
        emission = self._emission_rows(tokens.clamp(min=0), self._buffer("emission", len(tokens)))
        emission[0] = 1
        found = {
            "initial": torch.zeros_like(initial),
            "transition": torch.zeros_like(transition),
            "emission": self._buffer("found", len(tokens)).zero_(),
        }
        fast_transition = transition.to(self.product_dtype)
        group_tokens = _GROUP_TOKENS if initial.is_cpu else _GPU_GROUP_TOKENS
        max_rows = max(_MIN_GROUP_ROWS, group_tokens // max(1, drawn.shape[1]))
        logs = initial.new_zeros((), dtype=torch.float64)
        for rows, columns in self.processes.share(batch).packed(max_rows):
            sizes = tuple(map(len, columns))
            shape = len(sizes), len(rows), len(initial)
            buffers = [self._scratch[name] for name in ("emission", "found")] + [
                self._buffer(name, shape[0] * shape[1], self.product_dtype).view(shape)
                for name in ("predicted", "filtered")
            ]
            key = sizes, *((buffer.data_ptr(), len(buffer)) for buffer in buffers)
            work = partial(_expect, sizes, *buffers)
            more = self._graphs.run(key, work, initial, fast_transition, slots[rows])
            for own, part in zip((logs, found["initial"], found["transition"]), more, strict=True):
                own += part
        total = self.processes.sum(found.values(), float(logs))
        if not total > -torch.inf or not found["transition"].isfinite().all():
            raise ValueError("a sequence has probability 0 under the model; raise `smoothing`")
        found["transition"] *= transition
        found["emission"] = found["emission"][1:]
        found["emitted"] = found["emission"].sum(0)
        self.counts.update(found, batch.observed, rows={"emission": tokens[1:]})
        return total

    def _buffer(self, name: str, rows: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return reused memory: faulting in fresh pages costs as much as filling them."""
        states = len(self.counts.sums["initial"])
        if name not in self._scratch or len(self._scratch[name]) < rows:
            self._scratch[name] = self.unigram.new_empty(rows + rows // 8, states, dtype=dtype)
        return self._scratch[name][:rows]

    @property
    def _pseudocount(self) -> float:
        """`smoothing` in the units of the stored sums; a state never visited stays well defined."""
        return max(self.smoothing / self.counts.unit, torch.finfo(self.unigram.dtype).tiny ** 0.5)

    def _distribution(self, name: str) -> Tensor:
        counts = self.counts.sums[name]
        smoothed = counts + self._pseudocount / len(counts)
        return smoothed.div_(smoothed.sum(-1, keepdim=True))

    def _emission_rows(self, tokens: Tensor, out: Tensor) -> Tensor:
        torch.index_select(self.counts.sums["emission"], 0, tokens, out=out)
        out += self._pseudocount * self.unigram[tokens, None]
        return out.div_(self.counts.sums["emitted"] + self._pseudocount)

    def dense_parameters(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the initial, transition and emission probabilities."""
        counts = self.counts.sums["emission"]
        tokens = torch.arange(len(counts), device=counts.device)
        emission = self._emission_rows(tokens, torch.empty_like(counts))
        return self._distribution("initial"), self._distribution("transition"), emission.T

    def sparse_parameters(
        self, transitions: int, emissions: int
    ) -> tuple[Tensor, SparseRankOne, SparseRankOne]:
        """Return them with at most that many sparse entries, those most often used."""
        sums, pseudocount = self.counts.sums, self._pseudocount
        uniform = torch.full_like(sums["initial"], 1 / len(sums["initial"]))
        return (
            self._distribution("initial"),
            SparseRankOne.from_counts(sums["transition"], transitions, pseudocount * uniform),
            SparseRankOne.from_counts(sums["emission"].T, emissions, pseudocount * self.unigram),
        )


def _expect(
    sizes: tuple[int, ...],
    emission: Tensor,
    emitted: Tensor,
    before: Tensor,
    after: Tensor,
    initial: Tensor,
    transition: Tensor,
    drawn: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Add a group's expected emissions to `emitted`; `before` and `after` are scratch memory.

    Args:
        sizes: how many of the rows reach each position.
        drawn: [N, T, K], rows of `emission`.

    Returns:
        The log-likelihood, the initial counts, and the transition counts less their factor of A.
    """
    slots = [drawn[:size, t] for t, size in enumerate(sizes)]
    predicted, filtered, evidence = [], [], []
    likelihoods = (emission.index_select(0, column[:, 0]) for column in slots)
    for t, step in enumerate(passes.forward(initial, transition, likelihoods)):
        predicted.append(before[t, : sizes[t]].copy_(step.predicted))
        filtered.append(after[t, : sizes[t]].copy_(step.filtered))
        before[t, sizes[t] :].zero_()
        after[t, sizes[t] :].zero_()
        evidence.append(step.evidence)
    for t, posterior, ratio in passes.backward(transition, predicted, filtered, initial.dtype):
        emitted.index_add_(0, slots[t][:, 0], posterior)
        if slots[t].shape[1] > 1:
            prior = predicted[t].to(initial.dtype)
            ratio = ratio + _count_alternatives(prior, emission, slots[t][:, 1:], emitted)
        predicted[t].copy_(ratio)
    pairs = after[:-1].flatten(0, 1).T @ before[1:].flatten(0, 1)
    return torch.cat(evidence).log().sum(), initial * ratio.sum(0), pairs


def _count_alternatives(
    predicted: Tensor, emission: Tensor, slots: Tensor, emitted: Tensor
) -> Tensor:
    """Count the alternatives' emissions, and return their summed posterior over prediction."""
    weights = []
    for column in slots.T:
        joint = emission.index_select(0, column).mul_(predicted)
        weights.append((column > 0) / joint.sum(1))
        emitted.index_add_(0, column, joint.mul_(weights[-1][:, None]))
    offsets = torch.arange(len(slots) + 1, device=slots.device) * slots.shape[1]
    return sum_rows(emission, slots.flatten(), offsets, torch.stack(weights, 1).flatten())

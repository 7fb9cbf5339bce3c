"""Fits a sparse HMM to a corpus by stepwise EM."""

import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tqdm.auto import tqdm

from gelato.distillation.checkpoint import TrainingState, save_checkpoint
from gelato.distillation.config import DistillationConfig
from gelato.distillation.corpus import Corpus
from gelato.distillation.sampling import ALTERNATIVE_COUNT
from pc_core import HMM
from pc_core.devices import fast_dtype
from pc_core.hmm.em import StepwiseEM
from pc_core.processes import Processes

_SMOOTHING = 20.0
_ALTERNATIVES_PER_EPOCH = 3
_MIN_IMPROVEMENT = 0.005
# Smaller matrix products are no faster in bfloat16.
_MIN_STATES_FOR_BFLOAT16 = 256
# The interval between checkpoints, as a multiple of the time that the last one took to write.
_CHECKPOINT_INTERVAL_FACTOR = 20


class Trainer:
    """Runs EM with early stopping. Every process calls the same methods in the same order.

    Args:
        directory: where the first process saves the checkpoint and the best model.

    Attributes:
        best_model_directory: contains the pruned model with the best validation score so far.
    """

    def __init__(
        self, corpus: Corpus, config: DistillationConfig, directory: Path, processes: Processes
    ) -> None:
        self.best_model_directory = directory / "best"
        self._corpus = corpus
        self._config = config
        self._directory = directory
        self._processes = processes
        self._next_checkpoint_time = 0.0

    def save_checkpoint(self, state: TrainingState) -> None:
        """Save `state`, and schedule the next checkpoint. Only the first process may call it."""
        start_time = time.monotonic()
        save_checkpoint(state, self._directory)
        duration = time.monotonic() - start_time
        self._next_checkpoint_time = start_time + duration * (1 + _CHECKPOINT_INTERVAL_FACTOR)

    def run_epochs(self, state: TrainingState, show_progress: bool) -> None:
        """Update `state` in place, until the last epoch or until validation stops improving."""
        em = self._create_em(state)
        scores = state.validation_scores
        while len(scores) < self._config.epochs and not _has_converged(scores):
            epoch = len(scores)
            rng = np.random.default_rng([self._config.seed, epoch])
            shard_indices = rng.permutation(self._corpus.training_indices)
            completed_count = state.shard_count - epoch * len(shard_indices)
            with tqdm(
                desc=f"EM, epoch {epoch + 1}",
                initial=completed_count,
                total=len(shard_indices),
                disable=not show_progress,
            ) as progress_bar:
                for index in shard_indices[completed_count:]:
                    self._train_on_shard(em, index, epoch)
                    state.shard_count += 1
                    progress_bar.update()
                    if self._processes.first and time.monotonic() >= self._next_checkpoint_time:
                        self.save_checkpoint(state)
                score = self._processes.on_first(partial(self._validate_model, em, scores))
                progress_bar.set_postfix_str(f"held-out {score:.3f} nats per token")
            scores.append(score)
            self._processes.on_first(partial(self.save_checkpoint, state))

    def _create_em(self, state: TrainingState) -> StepwiseEM:
        device = self._corpus.device
        processes = self._processes
        tensors = processes.tensors_of_first(lambda: {"unigram": self._corpus.compute_unigram()})
        unigram = tensors["unigram"].to(device)
        is_large = self._config.states >= _MIN_STATES_FOR_BFLOAT16
        dtype = fast_dtype(device) if is_large else torch.float32
        return StepwiseEM(state.counts, unigram, _SMOOTHING, dtype, processes=processes)

    def _train_on_shard(self, em: StepwiseEM, index: int, epoch: int) -> None:
        corpus = self._corpus
        shard = self._processes.tensors_of_first(partial(corpus.shards.read, index))
        # Each epoch uses other alternatives; more of them in one epoch do not improve the model.
        columns = torch.arange(_ALTERNATIVES_PER_EPOCH) + epoch * _ALTERNATIVES_PER_EPOCH
        for row_indices in torch.arange(len(shard["tokens"])).chunk(corpus.steps_per_shard):
            sequences = corpus.create_sequences(shard["tokens"][row_indices])
            em.step(sequences, shard["alternatives"][row_indices][..., columns % ALTERNATIVE_COUNT])

    def _validate_model(self, em: StepwiseEM, previous_scores: list[float]) -> float:
        """Return the pruned model's held-out log-likelihood per token; save it if it is best."""
        corpus = self._corpus
        hmm = HMM(*em.sparse_parameters(self._config.transitions, self._config.emissions))
        shards = [corpus.create_sequences(corpus.read_tokens(i)) for i in corpus.validation_indices]
        log_prob = sum(float(hmm.log_prob(shard.tokens, shard.lengths).sum()) for shard in shards)
        score = log_prob / sum(shard.observed for shard in shards)
        if score > max(previous_scores, default=-np.inf):
            hmm.save(self.best_model_directory)
        return score


def _has_converged(scores: list[float]) -> bool:
    return len(scores) > 1 and scores[-1] < max(scores[:-1]) + _MIN_IMPROVEMENT

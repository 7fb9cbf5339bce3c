"""The teacher's samples, stored as shards of sequences."""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gelato.distillation.sampling import sample_model
from gelato.integrations.transformers.language_model import LanguageModel
from pc_core.processes import Tensors
from pc_core.random import make_generator
from pc_core.sequences import MISSING, Sequences
from pc_core.shards import Shards

CONTEXT_TOKENS = 8
_MAX_VALIDATION_STEPS = 4
_SHARDS_PER_VALIDATION_SHARD = 20
# EM converges faster with many small steps, regardless of the best batch size for sampling.
_TOKENS_PER_STEP = 2**15
_UNIGRAM_PSEUDOCOUNT = 1e-3


class ShardConfig(NamedTuple):
    """With the teacher, the prompts and a shard's index, this determines the shard.

    The field names are keys of the saved `sampling.json`; see `DistillationConfig`.
    """

    length: int
    batch_size: int
    seed: int


class Corpus:
    """The shards of one run. The first few are held out for validation.

    Attributes:
        token_counts: the number of sampled tokens in each shard.
        steps_per_shard: the number of EM steps into which a shard is split.
    """

    def __init__(self, shards: Shards, config: ShardConfig, device: torch.device) -> None:
        self.shards = shards
        self.device = device
        self.token_counts: list[int] = []
        self.steps_per_shard = -(-config.batch_size * config.length // _TOKENS_PER_STEP)
        self._config = config

    @property
    def validation_indices(self) -> range:
        """The indices of the held-out shards."""
        max_count = max(1, _MAX_VALIDATION_STEPS // self.steps_per_shard)
        return range(min(max_count, 1 + len(self.token_counts) // _SHARDS_PER_VALIDATION_SHARD))

    @property
    def training_indices(self) -> range:
        """The indices of the shards that are not held out."""
        return range(len(self.validation_indices), len(self.token_counts))

    def create_sequences(self, tokens: Tensor) -> Sequences:
        """Return `tokens` [rows, length], right-padded with MISSING, as sequences on the device."""
        tokens = tokens.to(self.device, torch.long)
        return Sequences(tokens, (tokens != MISSING).sum(1))

    def read_tokens(self, index: int) -> Tensor:
        """Return the tokens [rows, length] of shard `index`. Only the first process may call it."""
        return self.shards.read(index)["tokens"]

    def compute_unigram(self) -> Tensor:
        """Return the teacher's smoothed mean next-token distribution [V] in the training shards."""
        counts = (self.shards.read(index)["unigram"].double() for index in self.training_indices)
        total = reduce(torch.add, counts) + _UNIGRAM_PSEUDOCOUNT
        return (total / total.sum()).float()

    def sample_shards(
        self,
        teacher: LanguageModel,
        prompts: list[list[int]],
        token_count: int,
        on_progress: Callable[[int], object],
    ) -> None:
        """Read or sample shards until there are at least two, with `token_count` tokens in total.

        Args:
            prompts: token ids; each sample continues a random one.
            on_progress: called after each shard with the tokens that it adds, up to `token_count`.
        """
        shards = self.shards.each(partial(_sample_shard, teacher, prompts, self._config))
        remaining_tokens = token_count
        while len(self.token_counts) < 2 or remaining_tokens > 0:
            shard_tokens = int(next(shards)["sampled"])
            self.token_counts.append(shard_tokens)
            on_progress(max(0, min(remaining_tokens, shard_tokens)))
            remaining_tokens -= shard_tokens


def _sample_shard(
    teacher: LanguageModel, prompts: list[list[int]], config: ShardConfig, index: int
) -> Tensors:
    """Each row is the end of its prompt and then the sample, which is also what a guide reads."""
    rng = np.random.default_rng([config.seed, index])
    batch = [prompts[i] for i in rng.integers(len(prompts), size=config.batch_size)]
    generator = make_generator(int(rng.integers(2**63)), teacher.model.device)
    samples = sample_model(teacher.model, batch, config.length, teacher.end_tokens, generator)
    contexts = [teacher.get_current_text(prompt)[-CONTEXT_TOKENS:] for prompt in batch]
    context_lengths = torch.tensor([len(context) for context in contexts])[:, None]
    positions = torch.arange(int(context_lengths.max()) + config.length) - context_lengths
    is_sampled = (positions >= 0) & (positions < config.length)
    tokens = samples.tokens.new_full(positions.shape, MISSING)
    alternatives = tokens.new_full((*positions.shape, samples.alternatives.shape[2]), MISSING)
    tokens[positions < 0] = tokens.new_tensor([token for context in contexts for token in context])
    tokens[is_sampled] = samples.tokens.flatten()
    alternatives[is_sampled] = samples.alternatives.flatten(0, 1)
    return {
        "tokens": tokens,
        "alternatives": alternatives,
        "unigram": samples.unigram,
        "sampled": (samples.tokens != MISSING).sum(),
    }

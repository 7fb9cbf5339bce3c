"""Latent variable distillation: initializes the HMM from clusters of the teacher's states."""

import torch
from torch import Tensor
from torch.nn.functional import pad
from tqdm.auto import tqdm

from gelato.distillation.config import DistillationConfig
from gelato.distillation.corpus import Corpus
from gelato.distillation.teacher import compute_hidden_states
from gelato.errors import InvalidArgument
from gelato.integrations.transformers.language_model import LanguageModel
from pc_core.clustering import ITERATIONS, cluster
from pc_core.hmm.em import StepwiseEM
from pc_core.random import make_generator
from pc_core.sequences import MISSING, Sequences
from pc_core.stepwise import RunningCounts

_LABELLED_TOKENS_PER_STATE = 150
_CPU_BATCH_TOKENS = 2**10
_GPU_BATCH_TOKENS = 2**14


def compute_initial_counts(
    teacher: LanguageModel, corpus: Corpus, config: DistillationConfig, show_progress: bool
) -> RunningCounts:
    """Return the transition and emission counts of the first training shards.

    A token's HMM state is the cluster of the teacher's hidden state after that token.

    Raises:
        InvalidArgument: if the training shards have fewer tokens than `config.states`.
    """
    sequences = _read_first_sequences(corpus, _LABELLED_TOKENS_PER_STATE * config.states)
    token_count = sequences.observed
    if token_count < config.states:
        raise InvalidArgument(f"{token_count} tokens are too few for {config.states} states")
    features = _compute_features(teacher, sequences, show_progress)
    labels = torch.zeros_like(sequences.tokens)
    generator = make_generator(config.seed, corpus.device)
    with tqdm(total=ITERATIONS, desc="clustering", disable=not show_progress) as progress_bar:
        clusters = cluster(features, config.states, generator, progress_bar.update)
    labels[sequences.tokens != MISSING] = clusters
    sums = StepwiseEM.count_labelled(sequences, labels, config.states, teacher.logit_count)
    training_tokens = sum(corpus.token_counts[index] for index in corpus.training_indices)
    return RunningCounts(sums, 1 / token_count, token_count, training_tokens)


def _read_first_sequences(corpus: Corpus, token_count: int) -> Sequences:
    """Return the fewest leading training shards that have `token_count` tokens, or else all."""
    shards = []
    remaining_tokens = token_count
    for index in corpus.training_indices:
        shards.append(corpus.read_tokens(index))
        remaining_tokens -= corpus.token_counts[index]
        if remaining_tokens <= 0:
            break
    length = max(shard.shape[1] for shard in shards)
    padded = [pad(shard, (0, length - shard.shape[1]), value=MISSING) for shard in shards]
    return corpus.create_sequences(torch.cat(padded))


def _compute_features(teacher: LanguageModel, sequences: Sequences, show_progress: bool) -> Tensor:
    """Return the hidden state after each token, [tokens, hidden size], in row-major order."""
    lengths = sequences.lengths.cpu()
    offsets = lengths.cumsum(0) - lengths
    token_count = int(lengths.sum())
    is_cpu = sequences.tokens.device.type == "cpu"
    batch_tokens = _CPU_BATCH_TOKENS if is_cpu else _GPU_BATCH_TOKENS
    batch_size = max(1, batch_tokens * len(sequences) // token_count)
    # Sorting by length minimizes the padding in each batch.
    batches = lengths.argsort(stable=True).split(batch_size)
    features = torch.empty(0)
    for row_indices in tqdm(batches, desc="hidden states", disable=not show_progress):
        tokens = sequences.tokens[row_indices, : int(lengths[row_indices[-1]])]
        hidden_states = compute_hidden_states(teacher.model, tokens, teacher.start_token)
        if not len(features):
            features = hidden_states.new_empty(token_count, hidden_states.shape[2])
        is_token = torch.arange(tokens.shape[1]) < lengths[row_indices, None]
        batch_rows, positions = is_token.nonzero().T
        feature_indices = offsets[row_indices[batch_rows]] + positions
        features[feature_indices] = hidden_states[batch_rows, positions]
    return features

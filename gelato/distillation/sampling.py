"""Unsteered samples from a language model: the training data of a guide."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from gelato.integrations.transformers.session import ModelSession
from pc_core.random import draw
from pc_core.sequences import MISSING

ALTERNATIVE_COUNT = 8
# The probabilities of this many rows fit the CPU's cache.
_CPU_CHUNK_ROWS = 16
# Dropping rows copies the key-value cache, so finished rows stay until fewer than this are active.
_MIN_ACTIVE_FRACTION = 0.9


class Samples(NamedTuple):
    """Continuations, and statistics of the distributions that they were drawn from; on the CPU.

    Attributes:
        tokens: [rows, length], right-padded with MISSING.
        alternatives: [rows, length, ALTERNATIVE_COUNT], further draws from each distribution.
        unigram: [V], the sum of all the next-token distributions.
    """

    tokens: Tensor
    alternatives: Tensor
    unigram: Tensor


@torch.inference_mode()
def sample_model(
    model: PreTrainedModel,
    prompts: list[list[int]],
    length: int,
    end_tokens: list[int],
    generator: torch.Generator,
) -> Samples:
    """Continue each prompt at temperature 1.

    Args:
        prompts: the token ids of each row; none is empty.
        length: the maximum number of tokens in a sample.
        end_tokens: a sample ends with the first of these that is drawn.
        generator: on the model's device.

    Raises:
        UnsupportedModel: if the model's architecture cannot be run exactly.
    """
    session = ModelSession(model, prompts, length)
    device = session.device
    end_token_ids = torch.tensor(end_tokens, device=device, dtype=torch.long)
    samples = torch.full((len(prompts), length, 1 + ALTERNATIVE_COUNT), MISSING, device=device)
    unigram = torch.zeros(session.logits.shape[1], device=device)
    row_indices = torch.arange(len(prompts), device=device)
    is_active = torch.ones_like(row_indices, dtype=torch.bool)
    chunk_rows = _CPU_CHUNK_ROWS if device.type == "cpu" else len(prompts)
    for position in range(length):
        chunk_draws = []
        chunks = zip(session.logits.split(chunk_rows), is_active.split(chunk_rows), strict=True)
        for logits, active_mask in chunks:
            probabilities = logits.softmax(-1, dtype=torch.float32)
            unigram.addmv_(probabilities.T, active_mask.float())
            chunk_draws.append(draw(probabilities, generator, 1 + ALTERNATIVE_COUNT))
        draws = torch.cat(chunk_draws)
        samples[row_indices[is_active], position] = draws[is_active]
        tokens = draws[:, 0]
        is_active &= ~torch.isin(tokens, end_token_ids)
        if position + 1 == length or not is_active.any():
            break
        if is_active.float().mean() < _MIN_ACTIVE_FRACTION:
            active_indices = is_active.nonzero()[:, 0]
            session.advance(tokens[active_indices], active_indices)
            row_indices = row_indices[active_indices]
            is_active = is_active[active_indices]
        else:
            session.advance(tokens)
    return Samples(samples[..., 0].int().cpu(), samples[..., 1:].int().cpu(), unigram.cpu())

"""Operations on the language model that is being distilled."""

import math

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from gelato.distillation.config import DistillationConfig
from gelato.integrations.transformers.precision import lower_precision
from pc_core.devices import fast_dtype
from pc_core.files import digest

_MIN_BATCH_SIZE = 256
_MAX_BATCH_SIZE = 4096
_MIN_SHARD_COUNT = 20
_MEMORY_FRACTION = 0.25


def compute_weights_fingerprint(model: PreTrainedModel) -> str:
    """Hash the first values of each parameter, to detect a model that changed under one name."""
    values = [parameter.detach().flatten()[:16].bfloat16() for parameter in model.parameters()]
    return digest(torch.cat(values).tolist())


def choose_batch_size(
    model: PreTrainedModel, prompt_length: int, config: DistillationConfig
) -> int:
    """Return a batch size for sampling. On a GPU, small batches are bound by kernel launches.

    Args:
        prompt_length: the number of tokens in the longest prompt.
    """
    model_config = model.config.get_text_config()
    layer_count = getattr(model_config, "num_hidden_layers", None) or math.inf
    hidden_size = getattr(model_config, "hidden_size", None) or math.inf
    # Two-byte keys and values, which exist twice while rows are dropped, and copies of the logits.
    row_bytes = 8 * layer_count * hidden_size * (prompt_length + config.length)
    row_bytes += 20 * model_config.vocab_size
    max_batch_size = min(
        _MAX_BATCH_SIZE,
        _MEMORY_FRACTION * _get_free_gpu_memory(model.device) / row_bytes,
        config.tokens / config.length / _MIN_SHARD_COUNT,
    )
    batch_size = _MIN_BATCH_SIZE
    while 2 * batch_size <= max_batch_size:
        batch_size *= 2
    return batch_size


def _get_free_gpu_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def optimize_for_sampling(model: PreTrainedModel) -> None:
    """Freeze `model` and convert it, in place, to the fastest dtype of its device."""
    lower_precision(model.requires_grad_(False), fast_dtype(model.device), reuse_logits=True)


@torch.no_grad()
def compute_hidden_states(
    model: PreTrainedModel, tokens: Tensor, start_token: int | None
) -> Tensor:
    """Return the last layer's hidden state after each token, [rows, length, hidden size].

    Args:
        tokens: [rows, length], right-padded with negative values.
        start_token: prepended to each row, unless it is None.
    """
    inputs = tokens.to(model.device).clamp(min=0).long()
    if start_token is not None:
        inputs = nn.functional.pad(inputs, (1, 0), value=start_token)
    hidden_states: Tensor = model.base_model(
        input_ids=inputs, attention_mask=torch.ones_like(inputs), use_cache=False
    )[0]
    return hidden_states[:, -tokens.shape[1] :]

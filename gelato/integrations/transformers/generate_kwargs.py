"""The arguments of `transformers`' `generate` that must agree with the logits processor."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel

from gelato.errors import ContextOverflow, InvalidArgument
from gelato.integrations.transformers.logits_processor import SteeringProcessor

# What `generate` writes if neither it nor the generation config is given a length.
_DEFAULT_NEW_TOKENS = 20
# Each can end a text early, so None also overrides the model's generation config.
_STOPPING_ARGUMENTS = (
    "stop_strings",
    "stopping_criteria",
    "max_time",
    "max_length",
    "forced_eos_token_id",
)


def get_default_budget(model: PreTrainedModel, input_length: int) -> int:
    """Return the new tokens that `model.generate` writes at most, if it is given no length.

    Raises:
        ContextOverflow: if there is no room for any.
    """
    config = model.generation_config
    if config.max_new_tokens is not None:
        return int(config.max_new_tokens)
    max_length = config.max_length
    if max_length is None:
        max_length = input_length + _DEFAULT_NEW_TOKENS
        max_length = min(
            max_length, getattr(model.config, "max_position_embeddings", 0) or max_length
        )
    if max_length <= input_length:
        raise ContextOverflow(
            f"the inputs have {input_length} tokens, and model.generate stops at a total length of "
            f"{max_length}"
        )
    return int(max_length - input_length)


def merge_generate_kwargs(
    processor: SteeringProcessor,
    inputs: Mapping[str, Any] | Tensor,
    end_tokens: list[int],
    overrides: Mapping[str, Any],
) -> dict[str, Any]:
    """Return the inputs, `overrides`, the processor and every argument that can end a text."""
    for name in _STOPPING_ARGUMENTS:
        if overrides.get(name) is not None:
            raise InvalidArgument(
                f"{name} could end a text before it meets the constraint; put the ending in the "
                "constraint, with EndsWith or Sentences, or pass max_new_tokens"
            )
    requested = overrides.get("eos_token_id")
    if requested is not None and set(torch.as_tensor(requested).view(-1).tolist()) - {*end_tokens}:
        raise InvalidArgument(
            f"eos_token_id is {requested}, but the constraint is compiled for the end tokens "
            f"{end_tokens}; set model.generation_config.eos_token_id before making the SteeredModel"
        )
    return {
        **(inputs if isinstance(inputs, Mapping) else {"input_ids": torch.atleast_2d(inputs)}),
        **overrides,
        **dict.fromkeys(_STOPPING_ARGUMENTS),
        "max_new_tokens": processor.max_new_tokens,
        "eos_token_id": end_tokens or None,
        "logits_processor": LogitsProcessorList(
            [*overrides.get("logits_processor", ()), processor]
        ),
    }

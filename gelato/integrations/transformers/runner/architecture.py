"""Properties of a language model that can be read without running it."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from gelato.integrations.transformers.internals import get_execution_device, has_masked_lm_variant

_CONTEXT_LENGTH_ATTRIBUTES = "max_position_embeddings", "max_seq_len", "max_target_positions"
_STANDARD_LAYER_TYPES = {"full_attention", "sliding_attention"}


def unwrap_model(model: nn.Module) -> PreTrainedModel:
    """Return the transformers model inside any PEFT or `torch.compile` wrappers."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


def get_input_device(model: PreTrainedModel) -> torch.device:
    """Return the device for inputs. `model.device` is "meta" if the first weight is offloaded."""
    device: torch.device = model.device
    if device.type != "meta":
        return device
    return next(filter(None, map(get_execution_device, model.modules())), device)


def get_context_length(model: PreTrainedModel) -> int | None:
    """Return the number of positions available to input tokens, or None if there is no limit."""
    config = model.config.get_text_config()
    limits = (getattr(config, name, None) for name in _CONTEXT_LENGTH_ATTRIBUTES)
    length: int | None = next((limit for limit in limits if limit and limit > 0), None)
    if length is None:
        return None
    for name, module in model.named_modules():
        # RoBERTa and derived architectures count positions from `padding_idx` + 1.
        padding_index = getattr(module, "padding_idx", None)
        if name.endswith("position_embeddings") and padding_index is not None:
            length = min(length, module.num_embeddings - padding_index - 1)
    if config.model_type == "prophetnet":  # it also embeds the position after the last token
        length -= 1
    peft_config = getattr(model, "active_peft_config", None)
    return length - (getattr(peft_config, "num_virtual_tokens", None) or 0)


def get_rope_switch_lengths(model: PreTrainedModel) -> set[int]:
    """Return the input lengths above which LongRoPE changes the frequencies of all positions."""
    parameters = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return {
        entry["original_max_position_embeddings"]
        for entry in (parameters, *parameters.values())  # one entry, or one for each layer type
        if isinstance(entry, dict) and entry.get("rope_type") == "longrope"
    }


def has_input_dependent_adapter(model: PreTrainedModel) -> bool:
    """Return whether a PEFT adapter needs the whole input at every call.

    Prompt learning prepends its virtual tokens at each call, and activated LoRA searches the input
    for its invocation tokens.
    """
    configs: dict[str, Any] = getattr(model, "peft_config", None) or {}
    return any(
        config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None)
        for config in configs.values()
    )


def is_standard_decoder(model: PreTrainedModel) -> bool:
    """Return whether the model declares the interface of GPT-2 and Llama.

    Such a model has causal attention only, keeps all its state in a key-value cache, and honours
    `attention_mask` and `position_ids`.
    """
    base_model = unwrap_model(model)
    config = base_model.config.get_text_config()
    return bool(
        base_model.is_backend_compatible()
        and not has_masked_lm_variant(config.model_type)
        and getattr(config, "is_causal", True)
        and all(
            vars(module).get("is_causal", True) for module in base_model.get_decoder().modules()
        )
        and set(getattr(config, "layer_types", None) or ()) <= _STANDARD_LAYER_TYPES
    )

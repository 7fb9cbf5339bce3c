"""The undocumented APIs of transformers and accelerate that running a model depends on.

They may change in any release, so no other module of the integration refers to them.
"""

import torch
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.generation.utils import ALL_CACHE_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES


def get_cache_argument_names() -> list[str]:
    """Return the names under which architectures accept and return their cache."""
    return list(ALL_CACHE_NAMES)


def has_masked_lm_variant(model_type: str) -> bool:
    """Return whether the architecture `model_type`, such as "bert", is also a masked LM."""
    return model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def is_unfused_tanh_gelu(module: nn.Module) -> bool:
    """Return whether `module` computes `nn.GELU(approximate="tanh")` by elementary operations."""
    return isinstance(module, NewGELUActivation)


def get_execution_device(module: nn.Module) -> torch.device | None:
    """Return the device on which accelerate runs `module`; None if it did not dispatch it."""
    device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
    return None if device is None else torch.device(device)

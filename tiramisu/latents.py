"""The affine map between an autoencoder's latents and the U-Net's inputs."""

import inspect
from typing import Any

import diffusers
import torch
from torch import Tensor


def get_latent_normalization(autoencoder: Any) -> tuple[Tensor | float, Tensor | float]:
    """Return `scale` and `shift` such that the U-Net sees `(latents - shift) * scale`.

    Each is a float or a tensor [channels, 1, 1], as in diffusers' pipelines.

    Raises:
        ValueError: if the autoencoder's config does not determine them.
    """
    config = autoencoder.config
    if _lacks_saved_scaling_factor(autoencoder):
        raise ValueError(
            'the VQModel\'s config.json has no "scaling_factor": checkpoints older than that '
            f"field need 1.0, but diffusers assumes {config.scaling_factor}; add the field, or "
            "pass scaling_factor to VQModel.from_pretrained"
        )
    shift = config.get("shift_factor") or 0.0
    if config.get("latents_mean") is None or config.get("latents_std") is None:
        return config.scaling_factor, shift
    if shift:
        raise ValueError(
            "the autoencoder sets both shift_factor and latents_mean; diffusers' pipelines apply "
            "only one of them, so remove the other from its config"
        )
    mean, std = (
        torch.tensor(config[key], dtype=torch.float32, device=autoencoder.device).view(-1, 1, 1)
        for key in ("latents_mean", "latents_std")
    )
    return config.scaling_factor / std, mean


def _lacks_saved_scaling_factor(autoencoder: Any) -> bool:
    """Return whether a VQModel was loaded from a config file without `scaling_factor`."""
    config = autoencoder.config
    default = inspect.signature(diffusers.VQModel.__init__).parameters["scaling_factor"].default
    return (
        isinstance(autoencoder, diffusers.VQModel)
        and "_name_or_path" in config
        and "scaling_factor" in config.get("_use_default_values", ())
        and config.scaling_factor == default
    )

"""An unconditional diffusers model, seen as a function from a noisy image to a clean one.

All of tiramisu works with z = x_t / sqrt(alpha_bar): the clean image plus Gaussian noise whose
standard deviation is `sigma`. That makes every noise schedule and prediction type look alike.
"""

import hashlib
import math
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor

from pc_core.checkpoints import check_folder, check_weights, opening
from pc_core.devices import choose_device, choose_dtype, fast_dtype
from tiramisu.latents import get_latent_normalization

_INDEX = "model_index.json"
_PREDICTIONS = "epsilon", "v_prediction", "sample"
# Schedules that end in pure noise have alpha_bar = 0, and so no finite sigma.
_LEAST_ALPHA_BAR = 2**-24


class Level(NamedTuple):
    """One of the model's timesteps, and the noise there."""

    timestep: int
    sigma: float


class Diffusion:
    """A U-Net with its noise schedule and, for a latent model, its autoencoder.

    Attributes:
        shape: (channels, rows, columns) of what the U-Net denoises.
        scale: the pixels along one side of a latent cell; 1 for a pixel model.
        calls: how many images the U-Net has been given.
    """

    def __init__(self, unet: Any, scheduler: Any, autoencoder: Any = None, name: str = "") -> None:
        if not isinstance(unet, diffusers.UNet2DModel) or unet.class_embedding is not None:
            raise ValueError(f"tiramisu needs an unconditional UNet2DModel, which {name} lacks")
        self.prediction = scheduler.config.get("prediction_type", "epsilon")
        if not hasattr(scheduler, "alphas_cumprod") or self.prediction not in _PREDICTIONS:
            raise ValueError(
                f"a {type(scheduler).__name__} that predicts {self.prediction} is not supported: "
                f"the schedule must be one of betas, and predict one of {', '.join(_PREDICTIONS)}"
            )
        if scheduler.config.get("use_flow_sigmas"):
            raise ValueError("a scheduler with use_flow_sigmas=True is not supported")
        # diffusers ignores `timestep_type` for the other prediction types.
        self._has_continuous_timesteps = (
            isinstance(scheduler, diffusers.EulerDiscreteScheduler)
            and scheduler.config.timestep_type == "continuous"
            and self.prediction == "v_prediction"
        )
        if unet.config.out_channels not in (unet.config.in_channels, 2 * unet.config.in_channels):
            raise ValueError(
                f"tiramisu needs an unconditional UNet2DModel; that of {name} has in_channels="
                f"{unet.config.in_channels} and out_channels={unet.config.out_channels}"
            )
        size = unet.config.sample_size
        if size is None:
            raise ValueError("the U-Net's config has no sample_size")
        self.name, self.unet, self.autoencoder = name, unet.eval(), autoencoder
        rows, columns = (size, size) if isinstance(size, int) else size
        if rows % (step := 2 ** (len(unet.config.block_out_channels) - 1)) or columns % step:
            raise ValueError(f"the U-Net's sample_size, {size}, is not a multiple of {step}")
        self.shape: tuple[int, int, int] = unet.config.in_channels, rows, columns
        self.device: torch.device = unet.device
        alpha_bar = scheduler.alphas_cumprod.double().clamp(min=_LEAST_ALPHA_BAR)
        self.sigmas: Tensor = ((1 - alpha_bar) / alpha_bar).sqrt().cpu()
        self.scale, self.channels = 1, self.shape[0]
        if autoencoder is not None:
            self.scale = 2 ** (len(autoencoder.eval().config.block_out_channels) - 1)
            self.channels = autoencoder.config.in_channels
            self._latent_scale, self._latent_shift = get_latent_normalization(autoencoder)
        if self.channels not in (1, 3):
            raise ValueError(f"the model's images have {self.channels} channels, not 1 or 3")
        self.calls = 0
        self._dtype = unet.dtype

    @classmethod
    def load(
        cls, model: Any, device: str | torch.device | None, dtype: str | torch.dtype | None
    ) -> "Diffusion":
        """Load a hub id or a folder, from safetensors only, or take a pipeline as it is."""
        if not isinstance(model, str | Path):
            if not hasattr(model, "unet") or not hasattr(model, "scheduler"):
                raise ValueError("the model must be a hub id, a folder or a diffusers pipeline")
            if device is not None or dtype is not None:
                raise ValueError("a pipeline keeps its own device and dtype; move it with `to`")
            autoencoder = getattr(model, "vqvae", None) or getattr(model, "vae", None)
            return cls(model.unet, model.scheduler, autoencoder, "the pipeline")
        chosen = choose_device(device)
        dtype = choose_dtype(dtype) or fast_dtype(chosen)
        with opening("diffusion model", model, _INDEX) as options:
            index = diffusers.DiffusionPipeline.load_config(model, **options)
            if index.get("unet", [None])[-1] != "UNet2DModel" or "scheduler" not in index:
                raise ValueError("it is not a pipeline with an unconditional UNet2DModel")
            scheduler = _component(model, index, "scheduler", options)
            # Autoencoders overflow in half precision, and a CPU cannot search a codebook in it.
            dtypes = {"unet": dtype, "vqvae": torch.float32, "vae": torch.float32}
            networks = [_network(model, index, x, dtypes[x], options) for x in dtypes if x in index]
        unet, *autoencoders = (x.to(chosen, memory_format=torch.channels_last) for x in networks)
        return cls(unet, scheduler, next(iter(autoencoders), None), str(model))

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the model's images, in pixels."""
        return self.shape[2] * self.scale, self.shape[1] * self.scale

    @property
    def enlargement(self) -> float:
        """The U-Net's side over 32: the same features drown in that many times as much noise."""
        return math.sqrt(self.shape[1] * self.shape[2]) / 32

    @property
    def batch_size(self) -> int:
        """As many images as keep the device busy."""
        return max(
            1, int((16 if self.device.type == "cpu" else 256) / max(1, self.enlargement) ** 2)
        )

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the weights under any name and in any precision, by the signs of a layer."""
        weight = self.unet.conv_in.weight.detach()
        # Rounding to half precision can flush the smallest weights to zero.
        signs = (weight > 2**-14).contiguous().cpu().numpy()
        return hashlib.sha256(signs.tobytes()).hexdigest()[:16]

    def denoise(self, z: Tensor, level: Level) -> Tensor:
        """Return the estimate of the clean image."""
        shrink = (1 + level.sigma**2) ** -0.5
        noisy = (z * shrink).to(self._dtype, memory_format=torch.channels_last)
        timestep: int | Tensor = level.timestep
        if self._has_continuous_timesteps:
            # The U-Net would truncate a Python float to an integer.
            timestep = torch.tensor(math.log(level.sigma) / 4, dtype=torch.float32)
        # A model that learns its variance puts it in further channels.
        output = self.unet(noisy, timestep).sample[:, : z.shape[1]].to(z.dtype)
        self.calls += len(z)
        if self.prediction == "epsilon":
            output = z - level.sigma * output
        elif self.prediction == "v_prediction":
            output = shrink * (shrink * z - level.sigma * output)
        return self.clipped(output.contiguous())

    def clipped(self, clean: Tensor) -> Tensor:
        """Pixels lie in [-1, 1]. Latents have no bounds, whatever the scheduler's config says."""
        return clean.clamp(-1, 1) if self.autoencoder is None else clean

    def encode(self, pixels: Tensor) -> Tensor:
        """Return what the U-Net sees of pixels in [-1, 1]."""
        if self.autoencoder is None:
            return pixels
        output = self.autoencoder.encode(pixels.to(self.autoencoder.dtype))
        latents: Tensor = output.latents if "latents" in output else output.latent_dist.mode()
        return (latents.float() - self._latent_shift) * self._latent_scale

    def decode(self, clean: Tensor) -> Tensor:
        """Return pixels in [-1, 1]."""
        if self.autoencoder is not None:
            latents = clean / self._latent_scale + self._latent_shift
            clean = self.autoencoder.decode(latents.to(self.autoencoder.dtype)).sample
        return clean.float().clamp(-1, 1)


def _network(
    model: str | Path,
    index: dict[str, Any],
    part: str,
    dtype: torch.dtype,
    options: dict[str, bool],
) -> Any:
    network, report = _component(
        model,
        index,
        part,
        options,
        torch_dtype=dtype,
        use_safetensors=True,
        # The report then names them, and `check_weights` refuses them.
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    check_weights(model, report)
    return network.requires_grad_(False)


def _component(
    model: str | Path, index: dict[str, Any], part: str, options: dict[str, bool], **more: Any
) -> Any:
    kind = getattr(diffusers, str(index[part][-1]), None)
    if kind is None:
        raise ValueError(f"diffusers has no {index[part][-1]}")
    if Path(model, part).is_dir():
        check_folder(Path(model, part))
    else:
        try:
            kind.load_config(model, subfolder=part, **options)
        except OSError:
            # Early pipelines, Google's among them, keep all their files in one folder.
            return kind.from_pretrained(model, **options, **more)
    return kind.from_pretrained(model, subfolder=part, **options, **more)

"""Small diffusers components with random weights, and smooth pictures."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

diffusers = pytest.importorskip("diffusers")

QUICK = {"samples": 48, "steps": 2, "batch_size": 16, "latents": 2, "epochs": 3, "progress": False}


def waves(width, height, seed):
    """Return smooth RGB bytes [height, width, 3]."""
    random = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width, :3][:2] / 16
    a, b, phase = random.uniform(-3, 3, (3, 3))
    values = random.uniform(70, 185, 3) + 60 * np.sin(a * x + b * y + phase)
    return (values + random.normal(0, 2, values.shape)).clip(0, 255).astype(np.uint8)


def unet(size=16, channels=3, learned_variance=False, seed=0, **options):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return diffusers.UNet2DModel(
            size,
            channels,
            channels * (1 + learned_variance),
            block_out_channels=(8, 8),
            down_block_types=("DownBlock2D",) * 2,
            up_block_types=("UpBlock2D",) * 2,
            layers_per_block=1,
            norm_num_groups=4,
            **options,
        )


def pipeline(size=16, channels=3, learned_variance=False, seed=0, **schedule):
    network = unet(size, channels, learned_variance, seed)
    return diffusers.DDPMPipeline(network, diffusers.DDPMScheduler(**schedule))


def latent_pipeline(kind, **autoencoder_options):
    """Return a model of 16x16 pixels, through 8x8 latents of four channels."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        autoencoder = (diffusers.VQModel if kind == "vqvae" else diffusers.AutoencoderKL)(
            block_out_channels=(8, 8),
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            latent_channels=4,
            norm_num_groups=4,
            **autoencoder_options,
        )
        if kind == "vqvae":
            # An untrained codebook is too near zero for the decoder to show its entries.
            torch.nn.init.normal_(autoencoder.quantize.embedding.weight)
    scheduler = diffusers.DDIMScheduler(beta_schedule="scaled_linear")
    return SimpleNamespace(unet=unet(8, 4), scheduler=scheduler, **{kind: autoencoder})

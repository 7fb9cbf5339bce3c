"""Latent normalization and timesteps, compared with diffusers."""

import json

import pytest
import torch

from tests.tiramisu.toys import diffusers, latent_pipeline, unet
from tiramisu.diffusion import Diffusion, Level
from tiramisu.noise import Noise

CPU = torch.device("cpu")
STATISTICS = {"latents_mean": [0.5, -1.0, 0.0, 2.0], "latents_std": [0.5, 2.0, 1.0, 3.0]}


def make_ldm_pipeline(**autoencoder_options):
    model = latent_pipeline("vqvae", **autoencoder_options)
    return diffusers.LDMPipeline(model.vqvae, model.unet, model.scheduler)


@pytest.mark.parametrize("options", [{}, {"scaling_factor": 0.7}])
@torch.no_grad()
def test_ldm_pipeline_decodes_as_diffusers_in_memory_and_from_disk(options, tmp_path, monkeypatch):
    model = make_ldm_pipeline(**options)
    model.save_pretrained(tmp_path)
    latents = Noise([0], (4, 8, 8), CPU)() / 4
    step_output = diffusers.schedulers.scheduling_ddim.DDIMSchedulerOutput(prev_sample=latents)
    monkeypatch.setattr(model.scheduler, "step", lambda *_, **__: step_output)
    expected = model(num_inference_steps=1, generator=torch.Generator(), output_type="np").images
    for diffusion in Diffusion.load(model, None, None), Diffusion.load(tmp_path, "cpu", "float32"):
        actual = diffusion.decode(latents).movedim(1, 3) / 2 + 0.5
        torch.testing.assert_close(actual, torch.from_numpy(expected), atol=1e-4, rtol=0)


def test_saved_vq_model_without_scaling_factor_is_refused_until_it_is_set(tmp_path):
    make_ldm_pipeline().save_pretrained(tmp_path)
    config_path = tmp_path / "vqvae/config.json"
    config = json.loads(config_path.read_text())
    del config["scaling_factor"]
    config_path.write_text(json.dumps(config))
    model = diffusers.LDMPipeline.from_pretrained(tmp_path)
    for source in tmp_path, model:
        with pytest.raises(ValueError, match='has no "scaling_factor"'):
            Diffusion.load(source, None, None)
    model.vqvae = diffusers.VQModel.from_pretrained(tmp_path / "vqvae", scaling_factor=1.0)
    pixels = Noise([0], (3, 16, 16), CPU)()
    actual = Diffusion.load(model, None, None).encode(pixels)
    torch.testing.assert_close(actual, model.vqvae.encode(pixels).latents)


@torch.no_grad()
def test_latents_mean_and_std_are_applied_as_in_the_sdxl_pipeline():
    model = latent_pipeline("vae", scaling_factor=0.7, **STATISTICS)
    diffusion = Diffusion.load(model, None, None)
    pixels = Noise([0], (3, 16, 16), CPU)() / 3
    mean, std = (torch.tensor(values).view(1, 4, 1, 1) for values in STATISTICS.values())
    latents = diffusion.encode(pixels)
    expected = model.vae.encode(pixels).latent_dist.mode()
    torch.testing.assert_close(latents * std / 0.7 + mean, expected)
    torch.testing.assert_close(
        diffusion.decode(latents), model.vae(pixels).sample.clamp(-1, 1), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction"])
@pytest.mark.parametrize("timestep_type", ["discrete", "continuous"])
@torch.no_grad()
def test_denoising_matches_the_euler_scheduler(prediction_type, timestep_type):
    scheduler = diffusers.EulerDiscreteScheduler(
        10, beta_end=0.5, prediction_type=prediction_type, timestep_type=timestep_type
    )
    scheduler.set_timesteps(10)
    diffusion = Diffusion(unet(), scheduler)
    sample = Noise([0], (3, 16, 16), CPU)() / 2
    for index, timestep in zip(range(9, -1, -1), scheduler.timesteps, strict=True):
        output = diffusion.unet(scheduler.scale_model_input(sample, timestep), timestep).sample
        step = scheduler.step(output, timestep, sample, generator=torch.Generator())
        actual = diffusion.denoise(sample, Level(index, float(diffusion.sigmas[index])))
        expected = step.pred_original_sample.clamp(-1, 1)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_unsupported_configs_are_refused_by_field_name():
    with pytest.raises(ValueError, match="both shift_factor and latents_mean"):
        Diffusion.load(latent_pipeline("vae", shift_factor=0.1, **STATISTICS), None, None)
    with pytest.raises(ValueError, match="use_flow_sigmas"):
        Diffusion(unet(), diffusers.DPMSolverMultistepScheduler(use_flow_sigmas=True))
    super_resolution_unet = diffusers.UNet2DModel.from_config(unet().config, in_channels=6)
    with pytest.raises(ValueError, match="in_channels=6 and out_channels=3"):
        Diffusion(super_resolution_unet, diffusers.DDIMScheduler())

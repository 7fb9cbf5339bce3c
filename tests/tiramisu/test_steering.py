"""The denoiser, the posteriors and the sampler."""

import numpy as np
import pytest
import torch
from PIL import Image

import tiramisu
from pc_core import Evidence
from tests.tiramisu.toys import QUICK, diffusers, latent_pipeline, pipeline, unet, waves
from tiramisu.diffusion import Diffusion
from tiramisu.guide import Posteriors
from tiramisu.known import Known
from tiramisu.noise import Noise, Solver, levels

CPU = torch.device("cpu")


def close(first, second):
    """Batches of other sizes round differently."""
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).max() <= 1


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize("schedule", ["linear", "squaredcos_cap_v2"])
@pytest.mark.parametrize("learned", [False, True])
@torch.no_grad()
def test_the_clean_estimate_is_the_schedulers(prediction, schedule, learned):
    variance = "learned_range" if learned else "fixed_small"
    options = {"prediction_type": prediction, "beta_schedule": schedule, "variance_type": variance}
    model = pipeline(learned_variance=learned, num_train_timesteps=200, **options)
    diffusion, z = Diffusion.load(model, None, None), Noise([0, 1], (3, 16, 16), CPU)() / 2
    for level in levels(diffusion, 3, 2.0)[:-1]:
        x = z * model.scheduler.alphas_cumprod[level.timestep].sqrt()
        step = model.scheduler.step(model.unet(x, level.timestep).sample, level.timestep, x)
        torch.testing.assert_close(
            diffusion.denoise(z, level), step.pred_original_sample, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("steps", [1, 2, 20, 50])
@pytest.mark.parametrize("top", [0.001, 3, 1e9])
def test_levels_are_distinct_and_fall(steps, top):
    model = pipeline(num_train_timesteps=50, rescale_betas_zero_snr=True)
    sigmas = [level.sigma for level in levels(Diffusion.load(model, None, None), steps, top)]
    assert len(sigmas) == steps + 1
    assert np.isfinite(sigmas).all()
    assert (np.diff(sigmas) < 0).all()


@pytest.mark.parametrize("eta", [0, 1, 1.5])
def test_the_solver_samples_a_gaussian_from_its_exact_denoiser(painter, eta):
    path, noise = levels(painter.diffusion, 100, 30), Noise([0], (40_000,), CPU)
    z, solver = 0.3 + np.hypot(0.5, path[0].sigma) * noise(), Solver(eta, noise)
    for now, then in zip(path, path[1:], strict=False):  # noqa: RUF007
        z = solver.advance(z, 0.3 + (z - 0.3) * 0.25 / (0.25 + now.sigma**2), now, then)
    assert (float(z.mean()), float(z.std())) == pytest.approx((0.3, 0.5), abs=0.02)


@pytest.mark.parametrize("view", [16, 8, 4])
def test_posteriors_are_the_circuits_own_with_a_mask_for_each_row(view, pictures, tmp_path):
    circuit = tiramisu.distill(pipeline(), tmp_path, images=pictures, view=view, **QUICK)
    guide, random, sigma = (
        tiramisu.load(pipeline(), guide=tmp_path).guide,
        np.random.default_rng(0),
        0.4,
    )
    images = (
        torch.tensor(np.stack([waves(16, 16, 90 + i) for i in range(3)])).movedim(3, 1) / 127.5 - 1
    )
    holes = torch.tensor(random.random((2, 1, 16, 16)) < 0.1)[[0, 1, 0]]
    holes[..., 11:] = True
    z = images + sigma * Noise(range(3), (3, 16, 16), CPU)()
    block, rotation = 16 // view, torch.tensor(circuit.metadata["rotation"])

    def cells(x):
        return x.unflatten(3, (view, block)).unflatten(2, (view, block)).mean((3, 5))

    seen = torch.einsum("ij,njhw->nihw", rotation, cells(torch.where(holes, z, images)))
    noise = (sigma**2 * cells(holes.float()) / block**2).sqrt().expand_as(seen)
    expected = guide.view.enlarged(circuit.moments(Evidence(seen, noise)).mean)
    found = Posteriors(guide, Known(images * ~holes, holes)).disagreement(z, sigma, 0 * z)
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


def test_with_one_unit_the_correction_is_the_score_of_the_known_pixels(pictures, tmp_path, hole):
    circuit = tiramisu.distill(pipeline(), tmp_path, images=pictures, **QUICK | {"latents": 1})
    guide, sigma = tiramisu.load(pipeline(), guide=tmp_path).guide, 0.7
    image = torch.tensor(waves(16, 16, 99)).movedim(2, 0)[None] / 127.5 - 1
    holes = torch.tensor(hole)[None, None]
    z = (image + sigma * Noise([0], (3, 16, 16), CPU)()).requires_grad_()
    noise = sigma * holes.expand(1, 3, -1, -1)
    both = circuit.log_prob(Evidence(guide.view.of(z.where(holes, image)), noise))
    (score,) = torch.autograd.grad(both - circuit.log_prob(Evidence(guide.view.of(z), sigma)), z)
    found = Posteriors(guide, Known(image, holes)).correction(z.detach(), sigma)
    torch.testing.assert_close(found * holes, sigma**2 * score * holes, atol=2e-3, rtol=0)


@pytest.mark.parametrize("method", ["correction", "geometric"])
def test_each_image_of_a_batch_is_filled_as_if_alone(painter, photo, hole, method):
    images, masks = [photo, Image.fromarray(waves(50, 20, 1)), photo], [hole, (3, 9, 47, 10), "top"]
    together = painter.inpaint(images, masks, steps=3, seed=5, method=method)
    for result, image, mask in zip(together, images, masks, strict=True):
        assert close(result, painter.inpaint(image, mask, steps=3, seed=5, method=method))
    with pytest.raises(ValueError, match="3 images and 2 masks"):
        painter.inpaint(images, masks[:2])


def test_seeds_decide_the_samples_and_leave_the_global_generator(painter, photo, hole):
    state = torch.get_rng_state()
    samples = painter.inpaint(photo, hole, steps=2, n=3, seed=1)
    others = [painter.inpaint(photo, hole, steps=2, seed=seed) for seed in (2, None, None)]
    assert len({picture.tobytes() for picture in samples + others}) == 6
    assert close(samples[0], painter.inpaint(photo, hole, steps=2, seed=1))
    assert torch.equal(state, torch.get_rng_state())


def test_strength_zero_is_the_sampler_without_a_guide(painter, toy, photo, hole):
    plain = tiramisu.load(toy[0], guide="none", device="cpu", dtype="float32")
    results = [
        x.inpaint(photo, hole, steps=3, **options).tobytes()
        for x, options in [
            (plain, {}),
            (painter, {"strength": 0}),
            (painter, {"strength": 0.5}),
            (painter, {}),
            (painter, {"method": "geometric"}),
            (painter, {"method": "geometric", "strength": 0.5}),
        ]
    ]
    assert results[0] == results[1]
    assert len(set(results)) == 5


MODELS = {
    "vae": lambda: latent_pipeline("vae", scaling_factor=0.7),
    "vq": lambda: latent_pipeline("vqvae", scaling_factor=0.7),
    "grey": lambda: pipeline(channels=1),
    "wide, through a view": lambda: pipeline((32, 64)),
    "v, learned variance": lambda: pipeline(
        learned_variance=True, prediction_type="v_prediction", rescale_betas_zero_snr=True
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_other_models_distil_and_are_steered(name, tmp_path):
    model, picture = MODELS[name](), Image.fromarray(waves(30, 20, 0))
    tiramisu.distill(model, tmp_path, view=12, **QUICK | {"samples": 16})
    painter, box = tiramisu.load(model, guide=tmp_path), (5, 5, 14, 12)
    blanked = picture.copy()
    blanked.paste(0, box)
    result = painter.inpaint(picture, box, steps=3)
    assert result.tobytes() == painter.inpaint(blanked, box, steps=3).tobytes()
    assert result.tobytes() != painter.inpaint(picture, box, steps=3, strength=0).tobytes()
    result.paste(0, box)
    assert result.tobytes() == blanked.tobytes()


@pytest.mark.parametrize("kind", ["vae", "vqvae"])
@torch.no_grad()
def test_latents_are_scaled_and_never_clipped(kind):
    model, pixels = latent_pipeline(kind, scaling_factor=0.7), Noise([0], (3, 16, 16), CPU)() / 3
    diffusion = Diffusion.load(model, None, None)
    expected = getattr(model, kind)(pixels).sample.clamp(-1, 1)
    torch.testing.assert_close(
        diffusion.decode(diffusion.encode(pixels)), expected, atol=1e-4, rtol=0
    )
    assert diffusion.denoise(torch.full((1, 4, 8, 8), 5.0), levels(diffusion, 1, 0.1)[0]).min() > 4


def test_a_latent_model_loads_from_its_folder(tmp_path, photo):
    model = latent_pipeline("vqvae", scaling_factor=0.7)
    diffusers.LDMPipeline(model.vqvae, model.unet, model.scheduler).save_pretrained(tmp_path)
    painter = tiramisu.load(tmp_path, guide="none", device="cpu", dtype="bfloat16")
    assert (painter.diffusion.shape, painter.diffusion.size) == ((4, 8, 8), (16, 16))
    assert painter.inpaint(photo, "left", steps=2).tobytes() != photo.tobytes()


@pytest.mark.parametrize(("size", "factor"), [((8, 8), 2), ((11, 3), 4), ((20, 13), 2)])
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_the_blocks_of_an_enlargement_average_to_the_input(painter, size, factor, mode):
    small = Image.fromarray(waves(*size, 3) // 4 + 96).convert(mode)
    large = painter.upscale(small, factor, steps=2, start_noise=0.05)
    assert (large.size, large.mode) == ((size[0] * factor, size[1] * factor), mode)
    assert close(large.reduce(factor), small)
    assert not close(large, small.resize(large.size, Image.Resampling.NEAREST))


@pytest.mark.parametrize("factor", [2, 4])
def test_block_means_hold_at_black_and_white(painter, factor):
    levels = np.random.default_rng(0).choice([0, 3, 128, 250, 255], (6, 7, 3)).astype(np.uint8)
    large = np.asarray(painter.upscale(Image.fromarray(levels), factor, steps=2))
    assert np.abs(large.reshape(6, factor, 7, factor, 3).mean((1, 3)) - levels).max() <= 0.5


def test_fusing_keeps_each_region_and_fills_between(painter, photo):
    other = Image.fromarray(waves(16, 16, 7)).convert("L")
    fused = np.asarray(painter.fuse([photo, other], ["left", (6, 0, 16, 5)], steps=2))
    assert np.array_equal(fused[:, :8], np.asarray(photo)[:, :8])
    assert np.array_equal(fused[:5, 8:], np.asarray(other.convert("RGB"))[:5, 8:])
    assert not close(fused[5:, 8:], np.asarray(photo)[5:, 8:])
    with pytest.raises(ValueError, match="16x16 and 9x9"):
        painter.fuse([photo, photo.resize((9, 9))], ["left", "top"])


def test_every_entry_point_names_an_unknown_argument(painter, photo, tmp_path):
    for function, arguments in [
        (painter.upscale, [photo]),
        (painter.fuse, [[photo], ["left"]]),
        (tiramisu.distill, [pipeline(), tmp_path]),
    ]:
        with pytest.raises(ValueError, match="unknown argument 'prompt'"):
            function(*arguments, prompt="x")


def test_unsuitable_models_and_guides_are_refused(toy, tmp_path, painter, photo):
    with pytest.raises(ValueError, match="weights differ"):
        tiramisu.load(pipeline(seed=1), guide=toy[1])
    with pytest.raises(ValueError, match=r"shape of \(3, 16, 16\)"):
        tiramisu.load(pipeline(32), guide=toy[1])
    with pytest.warns(UserWarning, match="has no guide"):
        tiramisu.load(pipeline())
    with pytest.raises(ValueError, match="unconditional"):
        Diffusion(unet(num_class_embeds=3), diffusers.DDPMScheduler())
    with pytest.raises(ValueError, match="schedule must be one of betas"):
        Diffusion(unet(), diffusers.FlowMatchEulerDiscreteScheduler())
    with pytest.raises(ValueError, match="must divide"):
        painter.upscale(photo, 3)
    pipeline().save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(ValueError, match="safetensors"):
        tiramisu.load(tmp_path)

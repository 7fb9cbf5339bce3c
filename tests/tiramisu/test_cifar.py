"""The real model, with its bundled guide."""

import numpy as np
import pytest
import torch
from PIL import Image

import tiramisu
from tiramisu.distillation import teacher
from tiramisu.masks import read_mask
from tiramisu.noise import Noise


@pytest.fixture(scope="module")
def real():
    return tiramisu.load()


@pytest.fixture(scope="module")
def samples(real):
    noise = Noise(range(8), real.diffusion.shape, real.diffusion.device)
    return teacher.sample(real.diffusion, noise, 8)


@pytest.fixture(scope="module")
def photos(samples):
    arrays = ((samples + 1) * 127.5).round().byte().movedim(1, 3).cpu().numpy()
    return [Image.fromarray(array) for array in arrays]


def error(results, photos, where=...):
    differences = np.array(results, float) - np.array(photos, float)
    return np.square(differences[:, where]).mean()


def test_the_bundled_guide_brings_fills_nearer_the_truth(real, photos):
    hole = read_mask("expand1", (32, 32))
    steered, plain = (real.inpaint(photos, hole, steps=6, strength=x) for x in (1, 0))
    assert error(steered, photos, ~hole) == 0
    assert error(steered, photos, hole) < 0.9 * error(plain, photos, hole)


def test_a_view_of_half_the_side_steers_it_too(real, photos, tmp_path):
    """The pictures to fit are drawn from the bundled circuit, far faster than from the model."""
    drawn = real.guide.view.enlarged(real.guide.circuit.sample(48, seed=0)).clamp(-1, 1)
    for number, array in enumerate(((drawn + 1) * 127.5).byte().movedim(1, 3).cpu().numpy()):
        Image.fromarray(array).save(tmp_path / f"{number}.png")
    options = {"images": tmp_path, "view": 16, "latents": 2, "progress": False}
    circuit = tiramisu.distill(real.diffusion.name, tmp_path / "guide", **options)
    assert circuit.shape == (3, 16, 16)
    hole, viewed = read_mask((3, 5, 26, 28), (32, 32)), tiramisu.Painter(real.diffusion, circuit)
    steered, plain = (viewed.inpaint(photos, hole, steps=6, strength=x) for x in (1, 0))
    assert error(steered, photos, hole) < 0.9 * error(plain, photos, hole)


def test_upscaling_beats_repeating_pixels(real, photos):
    small = [photo.reduce(2) for photo in photos[:4]]
    blocky = [picture.resize((32, 32), Image.Resampling.NEAREST) for picture in small]
    assert error(real.upscale(small, steps=6), photos[:4]) < error(blocky, photos[:4])


def test_the_guide_scores_new_samples_as_its_config_says(real, samples):
    with torch.no_grad():
        score = real.guide.circuit.log_prob(real.guide.view.of(samples)).mean() / samples[0].numel()
    assert float(score) == pytest.approx(real.guide.circuit.metadata["held_out_log_prob"], abs=0.6)

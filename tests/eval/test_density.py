import numpy as np
import pytest
import torch

from eval.data import binary_set, images
from eval.density import binary, curves, learners, pictures

CPU = torch.device("cpu")


def test_the_published_figures_have_their_published_mean():
    assert np.mean(list(binary.PUBLISHED.values())) == pytest.approx(-52.08, abs=0.005)


def test_a_binary_set_reaches_its_entropy_from_either_format(tmp_path):
    random = np.random.default_rng(0)
    (tmp_path / "density" / "dna").mkdir(parents=True)
    splits = {
        name: random.integers(0, 2, (300, 2), np.uint8).repeat(2, 1)
        for name in ("train", "valid", "test")
    }
    np.savez(tmp_path / "density" / "ad.npz", **splits)
    np.savetxt(tmp_path / "density" / "dna" / "dna.test.data", splits["test"], "%d", ",")
    assert binary_set("dna", "test", tmp_path).tolist() == splits["test"].tolist()
    assert binary.run("ad", tmp_path, CPU).mixture == pytest.approx(-2 * np.log(2), abs=0.03)


def test_the_colour_transform_and_patches_lose_nothing():
    colours = torch.cartesian_prod(*[torch.arange(0, 256, 17, dtype=torch.uint8)] * 3)
    assert len(pictures.decorrelated(colours).unique(dim=0)) == len(colours)
    numbered = torch.arange(2 * 3 * 32 * 32).view(2, 3, 32, 32)
    cut = pictures.patches(numbered)
    assert cut.flatten().sort().values.tolist() == numbered.flatten().tolist()
    assert cut[1].tolist() == numbered[0, :, :8, 8:16].flatten().tolist()


def test_fair_coins_cost_one_bit_a_dimension(tmp_path):
    (tmp_path / "mnist").mkdir()
    for seed, split in enumerate(["train", "test"]):
        coins = np.random.default_rng(seed).integers(0, 2, (1200, 2, 3), np.uint8) * 255
        np.savez(tmp_path / "mnist" / f"{split}.npz", images=coins)
    assert images("mnist", "test", tmp_path).shape == (1200, 1, 2, 3)
    (result,) = pictures.mnist(tmp_path, CPU, latents=2, epochs=3)
    assert result.test == pytest.approx(1, abs=0.02)


def test_the_learners_reach_the_entropy_of_copied_coins(tmp_path):
    random = np.random.default_rng(0)
    (tmp_path / "density").mkdir()
    coins = random.integers(0, 2, (3, 600, 2), np.uint8).repeat(2, 2)
    np.savez(tmp_path / "density" / "ad.npz", train=coins[0], valid=coins[1], test=coins[2])
    scores = [
        *learners.fits("ad", tmp_path, CPU),
        next(learners.against_spflow("ad", tmp_path)).fit,
    ]
    assert scores == pytest.approx([-2 * np.log(2)] * 6, abs=0.03)


def test_flow_leaves_beat_gaussian_ones_on_a_skewed_table():
    rows = torch.tensor(np.random.default_rng(0).exponential(size=(900, 2)), dtype=torch.float32)
    train, valid, test = rows.split(300)
    gaussian, flow = (binary.mean_log_prob(p, test) for p in curves.compare(train, valid, (1,)))
    assert gaussian + 0.2 < flow < -1.9

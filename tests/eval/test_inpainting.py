import itertools
from importlib.util import find_spec

import pytest
import torch
from PIL import Image

import tiramisu
from eval.inpainting import metrics
from eval.inpainting.__main__ import main
from eval.inpainting.baselines import Task
from eval.inpainting.gaussian import FullGaussian
from eval.inpainting.legacy_checkpoint import read_float_storages
from eval.inpainting.methods import BASELINES
from tests.tiramisu.toys import QUICK, pipeline, waves
from tiramisu.diffusion import Diffusion
from tiramisu.noise import Noise, levels

CPU = torch.device("cpu")


@pytest.mark.skipif(find_spec("lpips") is None, reason="pip install --no-deps lpips")
def test_lpips_equals_the_lpips_package():
    """The figures are those of `lpips.LPIPS(net="vgg")`, version 0.1.4, on the same weights."""
    first = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0)) * 2 - 1
    second = first.roll(1, 3) * torch.tensor([1, 0.5, 0]).view(3, 1, 1, 1)
    found = metrics.Lpips(CPU)(first, second).tolist()
    assert found == pytest.approx([0.1140984, 0.1583917, 0.8816690], abs=1e-5)


def test_legacy_checkpoint_is_read_in_state_dict_order(tmp_path):
    path = tmp_path / "weights.pth"
    expected = [torch.arange(size) + index / 8 for index, size in enumerate([5, 2, 7, 7, 7])]
    state_dict = {f"lin{index}.weight": tensor for index, tensor in enumerate(expected)}
    torch.save(state_dict, path, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_float_storages(path), expected, atol=0, rtol=0)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match="not a legacy checkpoint of float32 tensors"):
        read_float_storages(path)


def test_kid_and_its_jackknife_equal_the_sums_written_out():
    made, real = (
        Noise([0], (5, 2, 4), CPU)()[0].double() + 0.5,
        Noise([1], (6, 4), CPU)()[0].double(),
    )

    def slowly(groups):
        def mean(pairs):
            return float(torch.stack([(a @ b / 4 + 1) ** 3 for a, b in pairs]).mean())

        within = [p for x in itertools.permutations(groups, 2) for p in itertools.product(*x)]
        across = itertools.product(torch.cat(groups), real)
        return mean(within) + mean(itertools.permutations(real, 2)) - 2 * mean(across)

    groups, (whole, values) = list(made), metrics.kid(made, real)
    assert whole == pytest.approx(slowly(groups))
    without = [slowly(groups[:i] + groups[i + 1 :]) for i in range(5)]
    assert values.tolist() == pytest.approx([5 * whole - 4 * x for x in without])


def test_the_single_gaussian_scores_as_torch_does():
    train, held_out = Noise([0, 1], (400, 6), CPU)().cumsum(2).double()
    normal = torch.distributions.MultivariateNormal(train.mean(0), train.T.cov())
    expected = float(normal.log_prob(held_out).mean()) / 6
    assert expected - 1e-5 <= FullGaussian(train).log_probs(held_out)[0] < expected + 0.01


@pytest.mark.parametrize("method", BASELINES, ids=lambda method: method.name)
def test_each_baseline_learns_the_hole_from_the_known_part(method):
    """The images are flat, so the denoiser is exact and one half gives away the other."""
    diffusion = Diffusion.load(pipeline(), None, None)
    diffusion.denoise = lambda z, level: (
        z.mean((2, 3), keepdim=True) / (1 + level.sigma**2 / (0.25 * 256))
    ).repeat(1, 1, 16, 16)
    truth = (Noise(range(16), (3, 1, 1), CPU)() / 2).expand(-1, -1, 16, 16)
    hole = (torch.arange(16) >= 8).expand(16, 1, 16, 16)
    settings, noise = dict(method.settings), Noise(range(100, 116), diffusion.shape, CPU)
    path = levels(diffusion, 20, settings.pop("top"))
    filled = method.fill(Task(diffusion, truth * ~hole, hole, path, noise), **settings)
    # A fill that ignores the known half is off by 0.5.
    assert (filled - truth)[..., 8:].square().mean() < 0.15


def test_the_benchmark_tunes_reports_and_resumes(tmp_path, monkeypatch, capsys):
    for split, seed in itertools.product(("train", "test"), range(8)):
        (tmp_path / split).mkdir(exist_ok=True)
        Image.fromarray(waves(20, 18, seed + len(split))).save(tmp_path / split / f"{seed}.png")
    pipeline().save_pretrained(tmp_path / "model")
    tiramisu.distill(tmp_path / "model", tmp_path / "guide", view=8, **QUICK)
    # Stand-ins for the two pretrained networks.
    monkeypatch.setattr(metrics, "Lpips", lambda _: lambda a, b: (a - b).abs().mean((1, 2, 3)))
    monkeypatch.setattr(metrics, "RealismFeatures", lambda _: lambda x: x.mean(3).flatten(1))
    words = [f"--{name}={tmp_path / name}" for name in ("model", "guide", "output")]
    words += [f"--data={tmp_path}", "--images=3", "--steps=2", "--samples=16", "--dtype=float32"]
    main(words)
    first, batches = capsys.readouterr().out, set(tmp_path.glob("output/batches/*"))
    assert all(f"| {method.name} | 0." in first for method in BASELINES)
    assert Image.open(tmp_path / "output/sheet.png").width > 14 * 128
    with monkeypatch.context() as patch:
        patch.setattr(Diffusion, "denoise", None)
        main([*words, "--no-timing"])
    assert capsys.readouterr().out.split("\n\n")[1] in first
    main([*words, "--no-timing", "--tune", "--only", "DDNM"])
    assert "DDNM {'top': 160, 'eta': 0.85}" in capsys.readouterr().err
    assert batches < set(tmp_path.glob("output/batches/*"))

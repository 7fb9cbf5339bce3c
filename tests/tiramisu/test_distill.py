import shutil

import pytest
import torch

import pc_core
import tiramisu
from pc_core.files import as_options
from tests.launching import launch
from tests.tiramisu.toys import QUICK, pipeline
from tiramisu.distillation import teacher


def weights(folder):
    return next(folder.glob("model-*")).read_bytes()


def test_a_killed_run_resumes_to_the_same_guide(tmp_path, monkeypatch):
    tiramisu.distill(pipeline(), tmp_path / "whole", **QUICK)
    sample, calls = teacher.sample, []

    def dying(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return sample(*arguments)

    monkeypatch.setattr(teacher, "sample", dying)
    with pytest.raises(KeyboardInterrupt):
        tiramisu.distill(pipeline(), tmp_path / "parts", **QUICK)
    tiramisu.distill(pipeline(), tmp_path / "parts", **QUICK)
    assert len(calls) == 4
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole")
    with pytest.raises(ValueError, match="another seed"):
        tiramisu.distill(pipeline(), tmp_path / "parts", seed=1, **QUICK)


def test_two_processes_distil_what_one_does(toy, tmp_path):
    options = QUICK | {"device": "cpu", "dtype": "float32"}
    one = tiramisu.distill(toy[0], tmp_path / "one", **options)
    del options["progress"]
    out, _ = launch("tiramisu", "distill", toy[0], "-o", tmp_path / "two", *as_options(options))
    assert out.count("held-out log-likelihood") == 1
    assert len(list(tmp_path.glob("two/work/shard-*"))) == 3
    two = pc_core.load(tmp_path / "two")
    rows = one.sample(20, seed=0)
    torch.testing.assert_close(two.log_prob(rows), one.log_prob(rows), rtol=1e-3, atol=0.1)


def test_a_folder_may_hold_other_files_and_damaged_ones(tmp_path, pictures):
    folder = shutil.copytree(pictures, tmp_path / "photos" / "nested")
    for name in "notes.txt", "._0.png", "broken.JPG":
        (folder / name).write_text("not a picture")
    options = QUICK | {"samples": 100, "batch_size": 1}
    with pytest.warns(UserWarning, match="broken.JPG.*left out"):
        guide = tiramisu.distill(pipeline(), tmp_path / "guide", images=folder.parent, **options)
    assert guide.metadata["training_images"] == 48 - 6
    assert str(tmp_path) not in guide.metadata["command"]


def test_the_guide_is_an_ordinary_circuit_that_fits_its_pictures(toy):
    circuit = pc_core.load(toy[1])
    # Independent pixels with the pictures' spread score about -0.6.
    assert circuit.metadata["held_out_log_prob"] > 1
    assert torch.isfinite(circuit.log_prob(circuit.sample(2, seed=0))).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 3}, "at least 8 images"),
        ({"view": 500}, "view must"),
        ({"images": "nowhere"}, "no pictures"),
    ],
)
def test_mistakes_are_named(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        tiramisu.distill(pipeline(), tmp_path, **QUICK | options)

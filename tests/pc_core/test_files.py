import json
import pathlib

import numpy as np
import pytest
import safetensors.torch
import torch

import pc_core
from pc_core import HMM
from tests.hmms import parameters, random_hmm


def assert_same(a, b, **tolerance):
    for x, y in zip(parameters(a), parameters(b), strict=True):
        np.testing.assert_allclose(x, y, **(tolerance or {"rtol": 0}))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("vocab_size", [5, 70_000])
def test_round_trip_is_exact(tmp_path, sparse, vocab_size):
    hmm = random_hmm(0, 3, vocab_size, sparse)
    hmm.metadata["note"] = "café"
    random_hmm(1, 2, 2).save(tmp_path)
    hmm.save(tmp_path)
    loaded = pc_core.load(tmp_path)
    assert_same(hmm, loaded)
    assert (type(loaded.emission), loaded.metadata) == (type(hmm.emission), {"note": "café"})
    assert len(list(tmp_path.iterdir())) == 2


def save_ctrl_g_checkpoint(hmm, directory, dtype, transition_scale=1):
    tensors = {"beta": hmm.emission.log(), "gamma": hmm.initial.log()}
    tensors["alpha_exp"] = transition_scale * hmm.transition
    tensors = {name: tensor.to(dtype).contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, directory / "model.safetensors")
    config = {"hidden_states": 3, "vocab_size": 5, "eos_token_id": 4}
    (directory / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)]
)
def test_ctrl_g_checkpoint(tmp_path, dtype, tolerance):
    hmm = random_hmm(0, 3, 5)
    save_ctrl_g_checkpoint(hmm, tmp_path, dtype, transition_scale=0.8)
    with pytest.raises(ValueError, match="of transition sums to"):
        HMM.load(tmp_path)
    save_ctrl_g_checkpoint(hmm, tmp_path, dtype)
    loaded = HMM.load(tmp_path)
    assert_same(hmm, loaded, rtol=tolerance)
    for probabilities in parameters(loaded):
        np.testing.assert_allclose(probabilities.sum(-1), 1, rtol=1e-6)
    with pytest.raises(ValueError, match="another kind of model"):
        hmm.save(tmp_path)


def test_a_save_that_fails_leaves_the_old_model(tmp_path, monkeypatch):
    old = random_hmm(0, 3, 5)
    old.save(tmp_path)
    replace = pathlib.Path.replace

    def fail_on_config(self, target):
        if target.name == "config.json":
            raise OSError("No space left on device")
        return replace(self, target)

    monkeypatch.setattr(pathlib.Path, "replace", fail_on_config)
    with pytest.raises(OSError, match="No space"):
        random_hmm(1, 4, 5).save(tmp_path)
    assert_same(old, HMM.load(tmp_path))


def test_damage_is_named(tmp_path):
    with pytest.raises(ValueError, match="has no config"):
        HMM.load(tmp_path)
    with pytest.raises(ValueError, match="neither a folder"):
        HMM.load(tmp_path / "absent")
    random_hmm(0, 3, 5).save(tmp_path)
    (weights,) = tmp_path.glob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(ValueError, match="cut short"):
        HMM.load(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="format version 99"):
        HMM.load(tmp_path)
    config.write_text("{")
    with pytest.raises(ValueError, match="not valid JSON"):
        HMM.load(tmp_path)

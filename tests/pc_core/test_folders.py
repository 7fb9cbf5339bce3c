"""The folders in tests/format_1 are never written again: every later version must open them."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import pc_core
from pc_core.circuits.leaves import LEAF_LAYERS
from pc_core.files import load_config

KEPT = Path(__file__).parents[1] / "format_1"
RECORDED = json.loads((KEPT / "recorded.json").read_text())


@pytest.mark.parametrize("name", RECORDED)
def test_the_first_format_opens_and_gives_its_recorded_values(name):
    model, recorded = pc_core.load(KEPT / name), RECORDED[name]
    assert (load_config(KEPT / name)["format_version"], type(model).__name__) == (
        1,
        recorded["type"],
    )
    tolerance = 1e-5 if name.endswith("float32") else 1e-8
    found = model.log_prob(recorded["rows"]).tolist()
    assert found == pytest.approx(recorded["log_prob"], abs=tolerance)


def test_the_kept_circuit_has_every_kind_of_node():
    assert set(load_config(KEPT / "circuit")["groups"]) == {"sum", "product", "outer", *LEAF_LAYERS}
    circuit = pc_core.load(KEPT / "circuit")
    assert (circuit.shape, circuit.metadata) == ((3, 5), {"note": "café"})


@pytest.fixture
def copy_of(tmp_path):
    def copy_of(name):
        if name != "ctrl-g":
            return shutil.copytree(KEPT / name, tmp_path / name)
        tensors = {"alpha_exp": torch.eye(2), "gamma": torch.zeros(2)}
        tensors["beta"] = torch.full((2, 4), 0.25).log()
        safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text('{"hidden_states": 2, "vocab_size": 4}')
        return tmp_path

    return copy_of


def refusal(source):
    with pytest.raises(ValueError, match=r"\A[^\n]+\Z") as caught:
        pc_core.load(source)
    assert str(source) in str(caught.value)
    return str(caught.value)


def change(folder, **entries):
    (folder / "config.json").write_text(json.dumps(load_config(folder) | entries))


@pytest.mark.parametrize("name", ["sparse-hmm", "circuit", "squared", "ctrl-g"])
def test_a_file_cut_short_or_missing_is_named(copy_of, name):
    folder = copy_of(name)
    for path in list(folder.iterdir()):
        whole = path.read_bytes()
        for length in 0, 5, len(whole) // 2, len(whole) - 2:
            path.write_bytes(whole[:length])
            assert path.name in refusal(folder)
        path.unlink()
        assert f"has no {path.name}" in refusal(folder)
        path.write_bytes(whole)


@pytest.mark.parametrize(
    ("name", "entries", "cause"),
    [
        ("dense-hmm", {"format_version": 2}, "format version 2, and this pcsteer reads 1"),
        ("circuit", {"format_version": 2, "kind": "new", "weights": []}, "format version 2"),
        ("dense-hmm", {"states": 7}, "has states 7, and its weights 3"),
        ("sparse-hmm", {"vocab_size": 9}, "has vocab_size 9, and its weights 5"),
        ("ctrl-g", {"hidden_states": 3}, "has hidden_states 3, and its weights 2"),
        ("dense-hmm", {"weights": "../model.safetensors"}, "does not name a file of weights"),
        ("dense-hmm", {"kind": "adapter"}, "another kind of model"),
        ("circuit", {"kind": "hmm"}, "not hold a usable HMM"),
        ("dense-hmm", {"kind": "circuit"}, "not hold a usable circuit"),
        ("circuit", {"kind": "generating circuit"}, "needs binary variables"),
        ("circuit", {"shape": [2]}, "does not hold 15 columns"),
        ("squared", {"groups": ["table"]}, "lists 1 groups of nodes, and has weights for 4"),
        ("squared", {"groups": ["spline"] * 4}, "lists spline nodes where"),
        ("squared", {"groups": ["wavelet"] * 4}, "unknown kind, 'wavelet'; upgrade"),
    ],
)
def test_a_config_that_does_not_fit_is_named(copy_of, name, entries, cause):
    change(folder := copy_of(name), **entries)
    assert cause in refusal(folder)


@pytest.mark.parametrize("name", ["sparse-hmm", "circuit"])
def test_no_entry_of_a_config_gives_a_traceback(copy_of, name):
    config = load_config(folder := copy_of(name))
    for key in config:
        for value in 7.5, "x", [[1]]:
            change(folder, **config | {key: value})
            refusal(folder)


def test_the_weights_of_another_model_are_refused(copy_of):
    (ours,), (other,) = (copy_of(x).glob("model-*") for x in ("dense-hmm", "sparse-hmm"))
    other.replace(ours)
    assert "checksum does not match" in refusal(ours.parent)


def test_a_foreign_model_is_refused_by_its_config_alone(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert "not pcsteer's or Ctrl-G's" in refusal(tmp_path)


def test_a_newer_model_is_not_overwritten(copy_of):
    change(folder := copy_of("circuit"), format_version=2)
    with pytest.raises(ValueError, match="format version 2"):
        pc_core.load(KEPT / "dense-hmm").save(folder)
    assert load_config(folder)["kind"] == "circuit"


@pytest.mark.parametrize(
    ("package", "own", "other"),
    [("gelato", "dense-hmm", "circuit"), ("tiramisu", "circuit", "dense-hmm")],
)
def test_distilling_leaves_a_model_that_it_cannot_replace(copy_of, package, own, other):
    distill = pytest.importorskip(f"{package}.distillation.pipeline").distill
    with pytest.raises(ValueError, match="another kind of model"):
        distill("unread", copy_of(other))
    change(folder := copy_of(own), format_version=2)
    with pytest.raises(ValueError, match="format version 2"):
        distill("unread", folder)
    (folder / "config.json").write_text('{"format_')
    with pytest.raises(ValueError, match="not valid JSON"):
        distill("unread", folder)

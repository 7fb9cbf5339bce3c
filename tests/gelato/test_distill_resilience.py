"""Distilling with several processes, kills, a full disk and damaged shards."""

import json
import resource

import numpy as np
import pytest

import gelato
from gelato.distillation import teacher
from gelato.distillation.config import DistillationConfig
from pc_core import HMM
from pc_core.files import as_options
from tests.hmms import parameters
from tests.launching import PATIENCE, alone, launch, machines, wait_for

CONFIG = {"tokens": 2500, "length": 16, "batch_size": 33, "states": 8, "epochs": 2}
OPTIONS = CONFIG | {"device": "cpu", "progress": False}


@pytest.fixture(scope="module")
def reference_directory(toy_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("one")
    gelato.distill(toy_directory, directory, **OPTIONS)
    return directory


def read_shards(directory):
    return [path.read_bytes() for path in sorted(directory.glob("work/shard-*"))]


def assert_same_guide(directory, expected_directory):
    assert read_shards(directory)[: len(read_shards(expected_directory))] == read_shards(
        expected_directory
    )
    pairs = zip(
        parameters(HMM.load(directory)), parameters(HMM.load(expected_directory)), strict=True
    )
    for actual_array, expected_array in pairs:
        np.testing.assert_allclose(actual_array, expected_array, rtol=1e-3, atol=1e-6)
    assert not [*directory.rglob("*.partial"), *directory.glob("work/training-*")]


def test_two_processes_give_the_same_guide_as_one(toy_directory, reference_directory, tmp_path):
    arguments = as_options(CONFIG | {"device": "cpu"})
    stdout, stderr = launch("gelato", "distill", toy_directory, "-o", tmp_path, *arguments)
    assert stdout.count("held-out log-likelihood") == 1
    assert stderr.count("sampling:   0%|          | 0.00/") == 1
    assert_same_guide(tmp_path, reference_directory)


def test_a_killed_machine_stops_the_other_and_the_run_resumes(
    toy_directory, reference_directory, tmp_path
):
    first = tmp_path / "first"
    second = tmp_path / "second"
    first.mkdir()
    second.mkdir()
    arguments = as_options(CONFIG | {"tokens": 10**8, "device": "cpu"})
    with machines(
        "gelato", "distill", toy_directory, "-o", "guide", *arguments, folders=[first, second]
    ) as processes:
        wait_for((first / "guide/work/shard-000001.safetensors").exists, processes[0])
        processes[1].kill()
        stdout, stderr = processes[0].communicate(timeout=PATIENCE)
    assert (processes[0].returncode, stdout) == (1, "")
    assert stderr.endswith("\nerror: another process has stopped, or cannot be reached\n")
    assert not [*second.iterdir(), *first.glob("guide/config.json")]
    gelato.distill(toy_directory, first / "guide", **OPTIONS)
    assert_same_guide(first / "guide", reference_directory)


def test_a_kill_during_any_write_loses_at_most_a_shard(
    toy_directory, reference_directory, tmp_path
):
    attempts = alone(
        "tests.gelato.interrupted_distill", toy_directory, tmp_path, json.dumps(OPTIONS)
    ).splitlines()
    sampled_counts = [line.count("sampled") for line in attempts if "sampled" in line]
    assert len(attempts) > 8
    assert sum(sampled_counts) <= len(read_shards(reference_directory)) + len(sampled_counts)
    assert [line.split()[-1] for line in attempts] == ["False"] * (len(attempts) - 1) + ["8"]
    assert (tmp_path / "config.json").read_text() == (
        reference_directory / "config.json"
    ).read_text()
    assert_same_guide(tmp_path, reference_directory)


def test_a_failed_write_names_the_file_and_keeps_the_shards(
    toy_directory, reference_directory, tmp_path
):
    """The file size limit is above a shard's size, and below a 64-state checkpoint's."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(
            OSError, match=r"^cannot write .*checkpoint.safetensors: File too large"
        ):
            gelato.distill(toy_directory, tmp_path, **OPTIONS | {"states": 64})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_shards(tmp_path) == read_shards(reference_directory)
    assert not [*tmp_path.rglob("*.partial"), *tmp_path.glob("config.json")]


def test_a_damaged_shard_is_sampled_again_at_the_recorded_size(
    toy_directory, reference_directory, tmp_path
):
    gelato.distill(toy_directory, tmp_path, **OPTIONS | {"epochs": 1})
    (tmp_path / "work/shard-000002.safetensors").write_bytes(
        read_shards(reference_directory)[2][:-9]
    )
    gelato.distill(toy_directory, tmp_path, **OPTIONS | {"batch_size": None})
    assert (tmp_path / "config.json").read_text() == (
        reference_directory / "config.json"
    ).read_text()


@pytest.mark.parametrize(
    ("gigabytes", "layer_count", "tokens", "batch_size"),
    [(0, 12, 10**7, 256), (78, 12, 10**7, 2048), (78, 12, 10**6, 512), (60, 160, 10**7, 256)],
)
def test_the_batch_size_grows_with_gpu_memory(
    toy, monkeypatch, gigabytes, layer_count, tokens, batch_size
):
    toy.model.config.update({"n_layer": layer_count, "n_embd": 768, "vocab_size": 50257})
    monkeypatch.setattr(teacher, "_get_free_gpu_memory", lambda _: gigabytes * 2**30)
    assert teacher.choose_batch_size(toy.model, 1, DistillationConfig(tokens=tokens)) == batch_size

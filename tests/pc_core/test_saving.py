"""Saves that overlap, are killed, or meet other files."""

import itertools
import multiprocessing
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pc_core
from pc_core import files
from tests.pc_core.test_folders import KEPT

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


def save_version(directory, version):
    files.save_model(directory, {"kind": "test", "version": version}, {"x": torch.tensor(version)})


def load_version(directory):
    config, tensors = files.load_model(directory)
    assert tensors["x"].item() == config["version"]
    return config["version"]


def save_and_load_repeatedly(directory, version):
    for _ in range(15):
        save_version(directory, version)
        assert load_version(directory) in range(3)


def test_concurrent_threads_leave_one_whole_model(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(save_and_load_repeatedly, [tmp_path] * 3, range(3)))
    assert len(os.listdir(tmp_path)) == 2


def test_concurrent_processes_leave_one_whole_model(tmp_path):
    children = [FORK.Process(target=save_and_load_repeatedly, args=(tmp_path, i)) for i in range(3)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0, 0]
    assert len(os.listdir(tmp_path)) == 2


def test_a_load_that_overlaps_a_save_returns_the_new_model(tmp_path, monkeypatch):
    def save_then_read(path):
        monkeypatch.undo()
        save_version(tmp_path, 1)
        return files.read_tensors(path)

    save_version(tmp_path, 0)
    monkeypatch.setattr(files, "read_tensors", save_then_read)
    assert load_version(tmp_path) == 1


def save_until_killed(directory, function_name, call_index):
    function = getattr(os, function_name)
    calls = itertools.count()

    def call_then_kill(*arguments):
        function(*arguments)
        if next(calls) == call_index:
            os.kill(os.getpid(), signal.SIGKILL)

    setattr(os, function_name, call_then_kill)
    save_version(directory, 1)


@pytest.mark.parametrize(
    ("function_name", "call_index", "expected_version"),
    [("fsync", 0, 0), ("replace", 0, 0), ("fsync", 1, 0), ("replace", 1, 1)],
)
def test_the_next_save_removes_only_what_a_killed_save_left(
    tmp_path, function_name, call_index, expected_version
):
    save_version(tmp_path, 0)
    user_files = {
        "model.safetensors",
        "model-backup.safetensors",
        "model-2027010812000000.safetensors",
        f".picture.png.{'0' * 32}.partial",
    }
    for name in user_files:
        shutil.copy(tmp_path / files.load_config(tmp_path)["weights"], tmp_path / name)
    child = FORK.Process(target=save_until_killed, args=(tmp_path, function_name, call_index))
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    assert load_version(tmp_path) == expected_version
    save_version(tmp_path, 2)
    model_files = {"config.json", files.load_config(tmp_path)["weights"]}
    assert set(os.listdir(tmp_path)) == model_files | user_files


@pytest.mark.parametrize(
    ("existing", "new"),
    [("dense-hmm", "circuit"), ("circuit", "dense-hmm"), ("circuit", "squared")],
)
def test_saving_over_another_kind_is_refused(tmp_path, existing, new):
    directory = shutil.copytree(KEPT / existing, tmp_path / "model")
    with pytest.raises(ValueError, match="another kind of model"):
        pc_core.load(KEPT / new).save(directory)
    assert files.load_model(directory)[0] == files.load_config(KEPT / existing)

import json

import pytest
import torch

from pc_core.devices import choose_device
from pc_core.launch import is_first_process, place
from tests.launching import launch
from tests.pc_core.launched import FITS, numbers, own_fit


def launched(folder, device):
    launch("tests.pc_core.launched", folder, device)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    return launched(tmp_path_factory.mktemp("launch"), "cpu")


@pytest.mark.parametrize("name", FITS)
def test_two_processes_fit_what_one_does(both, name):
    assert both[0][name] == both[1][name]
    assert both[0][name] == pytest.approx(numbers(*FITS[name]("cpu", 0)), rel=1e-7, abs=1e-9)


@pytest.mark.cuda
def test_two_processes_fit_on_gpus_what_one_does(tmp_path):
    for found in launched(tmp_path, "cuda"):
        for name, fit in FITS.items():
            assert found[name] == pytest.approx(numbers(*fit("cuda", 0)), rel=1e-5, abs=1e-7)


def test_each_takes_half_the_rows_and_a_scripts_own_group_is_kept(both):
    for found in both:
        assert (found["most rows"], found["left a group"]) == (70, False)
        assert found["in a group"] == pytest.approx(own_fit(0), rel=1e-4, abs=1e-5)


def test_a_plain_fit_is_the_processes_own(both):
    for rank, found in enumerate(both):
        assert found["own"] == pytest.approx(own_fit(rank), rel=1e-4, abs=1e-5)
    assert both[0]["first only"] == both[0]["own"]


def test_processes_that_disagree_are_refused(both):
    for found in both:
        assert "0 and 1 differ in their training rows" in found["other rows"]
        assert "differ in their options" in found["other options"]
        assert "differ in their model" in found["other size"]


def test_none_waits_for_one_that_failed_or_never_came(both):
    assert [found["failure"] for found in both] == [
        "process 1 failed: MemoryError: no room",
        "no room",
    ]
    assert "could not meet all 2 processes" in both[0]["stood up"]


def test_without_a_launcher_a_distributed_fit_is_a_plain_one():
    assert is_first_process()
    assert own_fit(0, distributed=True) == own_fit(0)


@pytest.mark.parametrize(
    "names",
    [
        ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ],
)
def test_each_process_takes_its_own_gpu(monkeypatch, names):
    for name, value in zip(names, "783", strict=True):
        monkeypatch.setenv(name, value)
    current = []
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    assert place() == (7, 8, 3)
    assert [choose_device(), choose_device("cuda")] == current == [torch.device("cuda:3")] * 2
    assert choose_device("cuda:1") == torch.device("cuda:1")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "True")
    assert choose_device() == torch.device("cpu")

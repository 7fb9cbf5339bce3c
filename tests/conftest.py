import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
# `select` overflows on a timeout of over 24 days, which some proxies' environments set.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(600, int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10))))
# The tests of CUDA name it; all others stay on the CPU.
os.environ["ACCELERATE_USE_CPU"] = "true"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")

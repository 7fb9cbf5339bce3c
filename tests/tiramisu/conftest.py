import numpy as np
import pytest
from PIL import Image

import tiramisu
from tests.tiramisu.toys import QUICK, pipeline, waves


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for seed in range(48):
        Image.fromarray(waves(16, 16, seed)).save(folder / f"{seed}.png")
    return folder


@pytest.fixture(scope="session")
def toy(tmp_path_factory, pictures):
    """The folders of a small untrained model, and of a guide fitted to smooth pictures."""
    folder = tmp_path_factory.mktemp("toy")
    pipeline().save_pretrained(folder / "model")
    tiramisu.distill(folder / "model", folder / "guide", images=pictures, **QUICK)
    return folder / "model", folder / "guide"


@pytest.fixture(scope="session")
def painter(toy):
    return tiramisu.load(toy[0], guide=toy[1], device="cpu", dtype="float32")


@pytest.fixture
def photo():
    return Image.fromarray(waves(16, 16, 100))


@pytest.fixture
def hole():
    marked = np.zeros((16, 16), bool)
    marked[4:12, 2:10] = True
    return marked

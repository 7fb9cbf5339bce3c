import pytest

import gelato
from tests.gelato.toys import make_byte_level_tokenizer, make_steered_model, make_tiny_model


@pytest.fixture
def toy():
    return make_steered_model()


@pytest.fixture(scope="session")
def toy_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    tokenizer = make_byte_level_tokenizer()
    tokenizer.save_pretrained(directory)
    make_tiny_model(tokenizer).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def gpt2():
    return gelato.load("openai-community/gpt2", device="cpu")

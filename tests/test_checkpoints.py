"""Language and diffusion models from damaged directories, and without a network."""

import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import gelato
import tiramisu
from gelato.integrations.transformers.language_model import LanguageModel
from tests.gelato.toys import make_byte_level_tokenizer, make_tiny_model
from tests.tiramisu.toys import pipeline

UNET_WEIGHTS = "unet/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def model_root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    tokenizer = make_byte_level_tokenizer()
    tokenizer.save_pretrained(directory / "gelato")
    make_tiny_model(tokenizer).save_pretrained(directory / "gelato")
    pipeline().save_pretrained(directory / "tiramisu")
    return directory


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def remove_first_tensor(path):
    tensors = sorted(load_file(path).items())[1:]
    save_file({name: tensor.clone() for name, tensor in tensors}, path, {"format": "pt"})


def change_config(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def remove_tokenizer(directory):
    for path in directory.glob("tokenizer*"):
        path.unlink()


@pytest.mark.parametrize(
    ("package", "name", "damage", "message"),
    [
        (gelato, "model.safetensors", truncate_file, "model.safetensors is damaged or cut short"),
        (gelato, "model.safetensors", remove_first_tensor, "they lack transformer.h.0"),
        (gelato, "tokenizer.json", truncate_file, "tokenizer.json is not valid JSON"),
        (
            gelato,
            "generation_config.json",
            truncate_file,
            "generation_config.json is not valid JSON",
        ),
        (gelato, "config.json", change_config(n_embd=32), "has another shape"),
        (gelato, "config.json", change_config(n_layer=3), "they lack transformer.h.2"),
        (gelato, ".", remove_tokenizer, "no tokenizer"),
        (
            gelato,
            ".",
            make_tiny_model(make_byte_level_tokenizer(), 0, 99).save_pretrained,
            "it has 99",
        ),
        (gelato, ".", shutil.rmtree, "neither a folder nor a hub id"),
        (tiramisu, UNET_WEIGHTS, truncate_file, "model.safetensors is damaged or cut short"),
        (tiramisu, UNET_WEIGHTS, remove_first_tensor, "they lack conv_in.bias"),
        (tiramisu, "unet/config.json", truncate_file, "config.json is not valid JSON"),
        (tiramisu, "unet/config.json", change_config(in_channels=1), "has another shape"),
        (tiramisu, "unet/config.json", change_config(sample_size=15), "not a multiple of 2"),
        (tiramisu, "scheduler/scheduler_config.json", change_config(beta_schedule="x"), "x is not"),
        (tiramisu, ".", shutil.rmtree, "neither a folder nor a hub id"),
    ],
)
def test_a_damaged_directory_gives_a_one_line_error(
    model_root, tmp_path, package, name, damage, message
):
    directory = shutil.copytree(model_root / package.__name__, tmp_path / "model")
    damage(directory / name)
    expected_type = gelato.ModelLoadError if package is gelato else ValueError
    with pytest.raises(expected_type, match=message) as error_info:
        package.load(directory, guide="none")
    assert "\n" not in str(error_info.value)


def test_unused_weights_get_a_warning(model_root, tmp_path):
    directory = shutil.copytree(model_root / "gelato", tmp_path / "model")
    change_config(n_layer=1)(directory / "config.json")
    with pytest.warns(UserWarning, match=r"does not use, such as transformer\.h\.1"):
        gelato.load(directory, guide="none")


def test_threads_load_models_with_tied_weights_concurrently(model_root):
    expected = load_file(model_root / "gelato" / "model.safetensors")["transformer.wte.weight"]
    with ThreadPoolExecutor(4) as pool:
        models = list(
            pool.map(lambda _: LanguageModel.load(model_root / "gelato", "cpu", None), range(8))
        )
    assert all(torch.equal(loaded.model.lm_head.weight, expected) for loaded in models)


@pytest.mark.parametrize(
    ("package", "output"),
    [(gelato, "."), (tiramisu, "."), (tiramisu, "unet"), (tiramisu, "scheduler")],
)
def test_distilling_into_the_model_directory_is_rejected(model_root, tmp_path, package, output):
    directory = shutil.copytree(model_root / package.__name__, tmp_path / "model")

    def read_files():
        return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}

    expected = read_files()
    with pytest.raises(gelato.InvalidArgument, match="another kind of model"):
        package.distill(directory, directory / output)
    assert read_files() == expected


OFFLINE_SCRIPT = """
import sys, time
import gelato.cli, tiramisu.cli
time.sleep = lambda _: print("waited to retry")
for main, line in [
    (gelato.cli.main, "generate cat --json --beams 1 --guide none --model local/gelato"),
    (tiramisu.cli.main, "inpaint a.png --mask left -o b.png --guide none --model local/tiramisu"),
    (gelato.cli.main, "generate cat"),
    (tiramisu.cli.main, "inpaint a.png --mask left -o b.png"),
]:
    sys.argv[1:] = line.split()
    try:
        main()
    except SystemExit as error:
        print(error.code)
"""


def test_offline_loading_uses_the_cache_without_retries(model_root, tmp_path):
    commit = "0" * 40
    for name in "gelato", "tiramisu":
        cached = tmp_path / "hub" / f"models--local--{name}"
        shutil.copytree(model_root / name, cached / "snapshots" / commit)
        (cached / "refs").mkdir()
        (cached / "refs" / "main").write_text(commit)
    Image.new("RGB", (16, 16)).save(tmp_path / "a.png")
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed_port.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "NO_PROXY": "127.0.0.1",
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        command = [sys.executable, "-c", OFFLINE_SCRIPT]
        process = subprocess.run(
            command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
        )
    text, *exit_codes, first, second = process.stdout.splitlines()
    assert ("cat" in json.loads(text)["text"].lower(), process.stderr) == (True, "")
    assert exit_codes == ["None", "b.png", "None"]
    assert all("the hub cannot be reached" in line for line in (first, second))

"""Bits a dimension on MNIST and CIFAR-10."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from torch import Tensor
from torch.nn.functional import conv2d, pad

from eval.data import images
from eval.density.binary import mean_log_prob
from eval.timing import time_call
from pc_core import Circuit, grow, hclt

_TEACHER = "timm/vgg16.tv_in1k"
_PATCH, _PATCHES_TO_DISTIL = 8, 12_000
# Clustering standardises each feature, so a feature weighs as much as it has copies.
_VALUE_COPIES = 6
# Larger steps forget a distilled or grown start at once, and end no better on validation images.
_WARM_STEP = 0.5
_MNIST_PULL = 10


class Result(NamedTuple):
    """Bits a dimension on the `valid` and `test` images, and the `seconds` of all the training."""

    name: str
    valid: float
    test: float
    epochs: int
    seconds: float


def bits(circuit: Circuit, rows: Tensor) -> float:
    return -mean_log_prob(circuit, rows) / rows[0].numel() / math.log(2)


def _fit(
    circuit: Circuit, train: Tensor, valid: Tensor, epochs: int, step: float = 0.9, pull: float = 30
) -> int:
    options = {"batch_size": 1024, "smoothing": 0.5, "range_smoothing": pull}
    return len(circuit.fit(train, valid, epochs=epochs, step_size=step, **options))


def _split(pictures: Tensor, share: int) -> tuple[Tensor, Tensor]:
    held_out = len(pictures) // share
    return pictures[:-held_out], pictures[-held_out:]


def mnist(folder: Path | None, device: torch.device, latents: int, epochs: int) -> list[Result]:
    """Fit a quarter of the latents, and twice double them and fit again, for `epochs` each time."""
    train, valid = _split(images("mnist", "train", folder).to(device), 12)

    def learn() -> tuple[Circuit, int]:
        circuit = hclt(train, math.ceil(latents / 4), categories=256, bins=8)
        done = _fit(circuit, train, valid, epochs, pull=_MNIST_PULL)
        for _ in range(2):
            circuit = grow(circuit)
            done += _fit(circuit, train, valid, epochs, _WARM_STEP, _MNIST_PULL)
        return circuit, done

    seconds, (circuit, done) = time_call(learn)
    test = images("mnist", "test", folder)
    return [Result("MNIST", bits(circuit, valid), bits(circuit, test), done, seconds)]


def decorrelated(pictures: Tensor) -> Tensor:
    """Return green, and red and blue less green. Bytes wrap round, so nothing is lost."""
    red, green, blue = pictures.unbind(1)
    return torch.stack([green, red - green + 128, blue - green + 128], 1)


def patches(pictures: Tensor) -> Tensor:
    cut = pictures.unfold(2, _PATCH, _PATCH).unfold(3, _PATCH, _PATCH)
    return cut.permute(0, 2, 3, 1, 4, 5).flatten(0, 2).flatten(1)


def _features(pictures: Tensor, weights: str) -> Tensor:
    """Return [patches, D, F]: each value, and how strongly VGG's first layer responds there."""
    with safe_open(weights, "pt", str(pictures.device)) as file:
        kernels, bias = (file.get_tensor(f"features.0.{name}") for name in ("weight", "bias"))
    inputs = pad((pictures / 255 - 0.45) / 0.225, (1, 1, 1, 1), "replicate")
    response = conv2d(inputs, kernels, bias).relu_().sum(1, keepdim=True).log()
    values = [patches(decorrelated(pictures)).float()] * _VALUE_COPIES
    return torch.stack([*values, patches(response.expand_as(pictures))], 2)


def cifar10(folder: Path | None, device: torch.device, latents: int, epochs: int) -> list[Result]:
    """An image's probability is the product of its patches', under one circuit for them all.

    The random start gets the epochs that fit into the whole time of the distilled one.
    """
    pictures, held_out = _split(images("cifar10", "train", folder).to(device), 10)
    train, valid, test = (
        patches(decorrelated(part))
        for part in (pictures, held_out, images("cifar10", "test", folder))
    )
    weights = hf_hub_download(_TEACHER, "model.safetensors")
    taught = pictures[: _PATCHES_TO_DISTIL * len(pictures) // len(train)]
    distilled, plain = (hclt(train, latents, categories=256, bins=32) for _ in range(2))
    distilling, _ = time_call(
        lambda: distilled.distill(patches(decorrelated(taught)), _features(taught, weights))
    )
    fitting, done = time_call(lambda: _fit(distilled, train, valid, epochs, _WARM_STEP))
    more = math.ceil(done * (distilling + fitting) / fitting)
    seconds, plain_done = time_call(lambda: _fit(plain, train, valid, more))
    return [
        Result(f"CIFAR-10, {name}", bits(circuit, valid), bits(circuit, test), *cost)
        for name, circuit, cost in (
            ("distilled", distilled, (done, distilling + fitting)),
            ("random start", plain, (plain_done, seconds)),
        )
    ]

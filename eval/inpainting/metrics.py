"""LPIPS, PSNR and KID of images in [-1, 1]."""

from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from torch import Tensor
from torch.nn.functional import conv2d, interpolate, max_pool2d

from eval.inpainting.legacy_checkpoint import read_float_storages

VGG, REALISM_NETWORK = "timm/vgg16.tv_in1k", "facebook/dinov2-small"
_VGG_BLOCKS = (0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28)
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BATCH = 32


def _standardised(images: Tensor) -> Tensor:
    mean, std = (images.new_tensor(x).view(3, 1, 1) for x in (_IMAGENET_MEAN, _IMAGENET_STD))
    return ((images + 1) / 2 - mean) / std


class Lpips:
    """LPIPS-VGG (Zhang et al., 2018). Only the channel weights come from the `lpips` package."""

    def __init__(self, device: torch.device) -> None:
        with safe_open(hf_hub_download(VGG, "model.safetensors"), "pt", str(device)) as file:
            self._blocks = [
                [[file.get_tensor(f"features.{i}.{x}") for x in ("weight", "bias")] for i in block]
                for block in _VGG_BLOCKS
            ]
        try:
            path = distribution("lpips").locate_file("lpips/weights/v0.1/vgg.pth")
        except PackageNotFoundError as error:
            raise ValueError("LPIPS needs its weights: pip install --no-deps lpips") from error
        self._channels = [
            weights.view(-1, 1, 1).to(device) for weights in read_float_storages(Path(str(path)))
        ]

    @torch.inference_mode()
    def __call__(self, first: Tensor, second: Tensor) -> Tensor:
        pairs = zip(first.split(_BATCH), second.split(_BATCH), strict=True)
        return torch.cat([self._distance(*pair) for pair in pairs])

    def _distance(self, first: Tensor, second: Tensor) -> Tensor:
        x, total = _standardised(torch.cat([first, second])), first.new_zeros(len(first))
        for block, channels in zip(self._blocks, self._channels, strict=True):
            for weight, bias in block:
                x = conv2d(x, weight, bias, padding=1).relu_()
            one, other = (x / (x.norm(dim=1, keepdim=True) + 1e-10)).chunk(2)
            total += ((one - other).square() * channels).sum(1).mean((1, 2))
            x = max_pool2d(x, 2)
        return total


def psnr(first: Tensor, second: Tensor) -> Tensor:
    return -10 * ((first - second) / 2).square().mean((1, 2, 3)).log10()


class RealismFeatures:
    """DINOv2's class token, on images enlarged to at least 112 pixels."""

    def __init__(self, device: torch.device) -> None:
        from transformers import AutoModel

        self._network = AutoModel.from_pretrained(REALISM_NETWORK, use_safetensors=True).to(device)

    @torch.inference_mode()
    def __call__(self, images: Tensor) -> Tensor:
        side = 112 if images.shape[-1] <= 112 else 224
        batches = (
            interpolate(batch, (side, side), mode="bicubic", antialias=True)
            for batch in images.split(_BATCH)
        )
        return torch.cat([self._network(_standardised(x)).pooler_output for x in batches])


def kid(made: Tensor, real: Tensor) -> tuple[float, Tensor]:
    """Return the unbiased KID of features `made` [N, M, F] against `real` [R, F].

    The M images of a row come from one original, so pairs within a row are left out. Also returns
    [N] jackknife values, whose standard error is KID's; those of two methods may be subtracted.
    """

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return (a.double() @ b.double().T / a.shape[1] + 1) ** 3

    count, each = made.shape[:2]
    flat = made.flatten(0, 1)
    within = kernel(flat, flat).view(count, each, count, each).mean((1, 3)).fill_diagonal_(0)
    across = kernel(flat, real).view(count, -1).mean(1)
    reals = kernel(real, real).fill_diagonal_(0).sum() / (len(real) * (len(real) - 1))
    whole = within.sum() / (count * (count - 1)) - 2 * across.mean() + reals
    others_within = (within.sum() - 2 * within.sum(1)) / ((count - 1) * (count - 2))
    without = others_within - 2 * (across.sum() - across) / (count - 1) + reals
    return float(whole), count * whole - (count - 1) * without


def standard_error(values: Tensor) -> float:
    return float(values.std() / len(values) ** 0.5)

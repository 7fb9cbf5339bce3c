"""Images, with the bundled guide but a tiny U-Net, so that the cost around the U-Net shows."""

import warnings
from functools import partial
from pathlib import Path

import diffusers
import numpy as np
import torch
from PIL import Image, ImageDraw

import tiramisu
from eval.sweep.cases import Case, Task, create_command
from pc_core import Circuit
from tiramisu.guide import BUNDLED

_WIDTHS = 40, 400, 4000


def _photo(width: int) -> Image.Image:
    coarse = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, width * 3 // 4), Image.Resampling.BICUBIC)


def _scratch(width: int) -> Image.Image:
    mask = Image.new("1", (width, width * 3 // 4))
    ImageDraw.Draw(mask).line((0, 0, *mask.size), 1, 3)
    return mask


def _save_models(folder: Path) -> None:
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        32,
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=4,
        add_attention=False,
    )
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder / "diffusion")
    guide = Circuit.load(BUNDLED / "ddpm-cifar10-32", "cpu")
    unguided = tiramisu.load(folder / "diffusion", guide="none", device="cpu")
    guide.metadata["weights"] = unguided.diffusion.fingerprint
    guide.save(folder / "guide")


def images(folder: Path) -> list[Case]:
    warnings.filterwarnings("ignore", "the fill will be")
    _save_models(folder)
    painter = tiramisu.load(folder / "diffusion", guide=folder / "guide", device="cpu")
    inpaint, small = painter.inpaint, _photo(32)

    def from_a_file(width: int) -> Task:
        _photo(width).save(photo := folder / "photo.jpg")
        models = "--model", folder / "diffusion", "--guide", folder / "guide"
        files = "-o", folder / "out.png", "--sheet", folder / "sheet.png"
        return create_command("tiramisu", "inpaint", photo, "--box", "8,8,24,24", *models, *files)

    def fuse(width: int) -> Task:
        photo = _photo(width)
        regions = (0, 0, width // 3, photo.height), (width * 2 // 3, 0, *photo.size)
        return partial(painter.fuse, [photo, photo], regions)

    return [
        Case(
            "width, a 16-pixel hole", _WIDTHS, lambda n: partial(inpaint, _photo(n), (8, 8, 24, 24))
        ),
        Case("width, half to fill", _WIDTHS, lambda n: partial(inpaint, _photo(n), "left")),
        Case(
            "width, a scratch across", _WIDTHS, lambda n: partial(inpaint, _photo(n), _scratch(n))
        ),
        Case("width, `fuse`", _WIDTHS, fuse),
        Case(
            "width, `upscale` by 4", (8, 32, 100), lambda n: partial(painter.upscale, _photo(n), 4)
        ),
        Case("samples", (1, 8, 80), lambda n: partial(inpaint, small, "left", n=n)),
        Case("steps", (2, 20, 200), lambda n: partial(inpaint, small, "left", steps=n)),
        Case("width, `tiramisu inpaint --sheet`", _WIDTHS, from_a_file),
    ]

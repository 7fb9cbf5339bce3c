"""The images to fit, with their teacher features."""

import math
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d
from tqdm.auto import tqdm

from pc_core.files import digest
from pc_core.processes import ALONE, Processes
from pc_core.random import child_seed, make_generator
from pc_core.shards import Shards
from tiramisu.diffusion import Diffusion
from tiramisu.distillation import teacher
from tiramisu.image_files import load_image
from tiramisu.noise import Noise
from tiramisu.pictures import Canvas, picture_files, with_channels
from tiramisu.settings import Distilling
from tiramisu.view import choose_block

_LEAST_IMAGES, _HELD_OUT_ONE_IN = 8, 8
# One step of an 8-bit pixel. Without this much jitter, flat images have no finite density.
JITTER = 2 / 255


class Corpus(NamedTuple):
    """Averages over squares of side `block` of the images, and the `features` of `train`."""

    train: Tensor
    held_out: Tensor
    features: Tensor
    block: int


def gather(
    diffusion: Diffusion,
    work: Path,
    images: Path | None,
    settings: Distilling,
    progress: bool,
    processes: Processes = ALONE,
) -> Corpus:
    """Sample the model, or read the folder of `images`, as far as `work` lacks them."""
    block = choose_block(*diffusion.shape[1:], settings.view)
    files = None if images is None else picture_files(images)
    source = {
        "model": diffusion.fingerprint,
        "folder of images": files and digest([(x.name, x.stat().st_size) for x in files]),
        "view": block,
        **{name: getattr(settings, name) for name in ("steps", "batch_size", "seed")},
    }
    count = settings.samples if files is None else min(settings.samples, len(files))
    _require_enough(count, settings)
    stored = Shards(work, source, processes)
    if files is not None:
        files = [files[i] for i in np.random.default_rng(settings.seed).permutation(len(files))]
    shards: list[dict[str, Tensor]] = []
    label = "sampling" if files is None else "reading"
    with tqdm(desc=label, total=count, unit="image", disable=not progress) as bar:
        make = partial(_shard, diffusion, files, block, settings)
        for shard in stored.each(make, math.ceil(count / settings.batch_size)):
            bar.update(min(settings.batch_size, count - len(shards) * settings.batch_size))
            shards.append(shard)
    views, features = (
        torch.cat([shard[name] for shard in shards])[:count].to(diffusion.device, torch.float32)
        for name in ("images", "features")
    )
    _require_enough(len(views), settings)
    views = jittered(views, settings.seed)
    held_out = len(views) // _HELD_OUT_ONE_IN
    return Corpus(views[held_out:], views[:held_out], features[held_out:], block)


def jittered(images: Tensor, seed: int) -> Tensor:
    generator = make_generator(seed, images.device)
    return images + torch.empty_like(images).uniform_(-JITTER / 2, JITTER / 2, generator=generator)


def _require_enough(count: int, settings: Distilling) -> None:
    if count < (least := max(_LEAST_IMAGES, 2 * settings.latents)):
        raise ValueError(
            f"{settings.latents} latents need at least {least} images, and there are {count}"
        )


@torch.inference_mode()
def _shard(
    diffusion: Diffusion, files: list[Path] | None, block: int, settings: Distilling, index: int
) -> dict[str, Tensor]:
    rows = range(index * settings.batch_size, (index + 1) * settings.batch_size)
    pictures = None if files is None else list(_read(files[rows.start : rows.stop], diffusion))
    if pictures == []:
        return {"images": torch.empty(0), "features": torch.empty(0)}
    seeds = [child_seed(settings.seed, row) for row in rows[: len(pictures or rows)]]
    noise = Noise(seeds, diffusion.shape, diffusion.device)
    if pictures is None:
        clean = teacher.sample(diffusion, noise, settings.steps)
    else:
        clean = diffusion.encode(torch.stack(pictures).to(diffusion.device))
    features = teacher.features(diffusion, clean, noise)
    return {"images": avg_pool2d(clean, block).half(), "features": features.half()}


def _read(files: list[Path], diffusion: Diffusion) -> Iterator[Tensor]:
    for file in files:
        try:
            picture = load_image(file, exact_depth=False, single_frame=False)
        except ValueError as error:
            warnings.warn(f"{error}; it is left out", stacklevel=2)
            continue
        yield with_channels(Canvas(picture).middle(diffusion.size), diffusion.channels)

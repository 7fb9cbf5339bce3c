"""A diffusion model with its guide: the object that users hold."""

import secrets
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from pc_core import Circuit
from pc_core.checks import validate_integer
from pc_core.random import child_seed
from tiramisu import sampler
from tiramisu.diffusion import Diffusion
from tiramisu.enlargement import Enlargement
from tiramisu.fusion import collage
from tiramisu.guide import Posteriors, find_guide
from tiramisu.image_files import load_image
from tiramisu.known import Known
from tiramisu.masks import read_mask
from tiramisu.noise import Noise
from tiramisu.repair import Repair
from tiramisu.settings import MODEL, MOST_SAMPLES, Steering, parse_options
from tiramisu.windows import Window, plan

# Fills a batch, given what is known and each row's seed.
_Fill = Callable[[Known, list[int]], Tensor]
_COARSE = 2
MOST_SAMPLED_PIXELS = 400_000_000


class _Job(NamedTuple):
    work: Repair | Enlargement
    rounds: list[list[Window]]
    seed: int


class Painter:
    """Fills holes in images. Wrong input is a `ValueError`.

    Images are PIL images or paths. Results are new PIL images, upright and in the input's mode.
    `options` are the fields of `Steering`. With `n`, each result is a list of that many samples.
    The same `seed` gives the same result, and None gives a new one each time.

    Attributes:
        progress: whether to show a progress bar on a terminal.
    """

    def __init__(self, diffusion: Diffusion, guide: str | Path | Circuit | None = None) -> None:
        self.diffusion, self.guide, self.progress = diffusion, find_guide(guide, diffusion), False

    def inpaint(
        self, image: Any, mask: Any, *, n: int | None = None, seed: int | None = 0, **options: Any
    ) -> Any:
        """Fill what `mask` marks in `image`. Either may be a list, and then the result is one."""
        fill = partial(self._sample, parse_options(Steering, options))
        return self._repair(image, mask, n, seed, fill)

    def guess(self, image: Any, mask: Any) -> Any:
        """Fill the hole with the circuit's posterior mean, without the U-Net."""
        if (guide := self.guide) is None:
            raise ValueError("there is no guide to make a guess")
        return self._repair(image, mask, None, 0, lambda known, _: Posteriors(guide, known).guess())

    def fuse(self, images: Sequence[Any], regions: Sequence[Any], **options: Any) -> Any:
        """Keep each region from its image, and fill what lies between."""
        return self.inpaint(*collage(images, regions), **options)

    def upscale(
        self,
        image: Any,
        factor: int = 2,
        *,
        n: int | None = None,
        seed: int | None = 0,
        **options: Any,
    ) -> Any:
        """Return an image `factor` times as wide and high, whose blocks average to `image`."""
        fill = partial(self._sample, parse_options(Steering, options))
        seeds = _seeds(seed, n)
        pictures = map(load_image, image if isinstance(image, list | tuple) else [image])
        works = [(Enlargement(self.diffusion, x, factor), own) for x in pictures for own in seeds]
        results = self._run([_Job(work, [work.windows], own) for work, own in works], fill, n)
        return results if isinstance(image, list | tuple) else results[0]

    def _repair(self, image: Any, mask: Any, n: int | None, seed: int | None, fill: _Fill) -> Any:
        seeds, jobs = _seeds(seed, n), []
        several = isinstance(image, list | tuple), isinstance(mask, list)
        count = len(image) if several[0] else len(mask) if several[1] else 1
        if several[1] and len(mask) != count:
            raise ValueError(f"there are {count} images and {len(mask)} masks")
        for index in range(count):
            picture = load_image(image[index] if several[0] else image)
            hole = read_mask(mask[index] if several[1] else mask, picture.size, picture)
            if len(seeds) * hole.size > MOST_SAMPLED_PIXELS:
                raise ValueError(
                    f"{len(seeds)} samples of {picture.width}x{picture.height} are past the limit "
                    f"of {MOST_SAMPLED_PIXELS:,} pixels together"
                )
            rounds = self._plan(hole)
            jobs += [_Job(Repair(self.diffusion, picture, hole), rounds, own) for own in seeds]
        results = self._run(jobs, fill, n)
        return results if any(several) else results[0]

    def _plan(self, hole: np.ndarray) -> list[list[Window]]:
        rounds, (width, height) = plan(hole, self.diffusion.size), self.diffusion.size
        across, down = rounds[0][0].frame.size if rounds else (0, 0)
        if (zoom := max(across / width, down / height)) > _COARSE:
            warnings.warn(
                f"the fill will be {zoom:.0f} times coarser than the image, and look blurred: the "
                f"model sees {across}x{down} pixels around the hole as {width}x{height}",
                stacklevel=4,
            )
        return rounds

    def _sample(self, steering: Steering, known: Known, seeds: list[int]) -> Tensor:
        noise = Noise(seeds, self.diffusion.shape, self.diffusion.device)
        return sampler.fill(self.diffusion, self.guide, known, noise, steering)

    @torch.inference_mode()
    def _run(self, jobs: list[_Job], fill: _Fill, n: int | None) -> list[Any]:
        total = sum(len(windows) for job in jobs for windows in job.rounds)
        with tqdm(
            total=total, unit="window", leave=False, disable=not self.progress or None
        ) as bar:
            for batch in _batches(jobs, self.diffusion.batch_size):
                values, holes, blocks = zip(*(j.work.evidence(w) for j, w in batch), strict=True)
                known = Known(torch.cat(values), torch.cat(holes), blocks[0])
                seeds = [child_seed(j.seed, w.core.top << 32 | w.core.left) for j, w in batch]
                made = self.diffusion.decode(fill(known, seeds))
                if not made.isfinite().all():
                    raise ValueError("the model gave values that are not finite; try float32")
                for (job, window), pixels in zip(batch, made, strict=True):
                    job.work.write(window, pixels)
                bar.update(len(batch))
        pictures: list[Image.Image] = [job.work.canvas.picture for job in jobs]
        return pictures if n is None else [pictures[i : i + n] for i in range(0, len(jobs), n)]


def _batches(jobs: list[_Job], size: int) -> Iterator[list[tuple[_Job, Window]]]:
    """Windows of different jobs share a batch; those of different rounds never do."""
    for each in zip_longest(*(job.rounds for job in jobs), fillvalue=()):
        due = [(job, window) for job, own in zip(jobs, each, strict=True) for window in own]
        yield from (due[start : start + size] for start in range(0, len(due), size))


def _seeds(seed: int | None, n: int | None) -> list[int]:
    count, seed = 1 if n is None else n, secrets.randbits(63) if seed is None else seed
    validate_integer("n", count, 1, MOST_SAMPLES)
    validate_integer("seed", seed, 0)
    return [child_seed(int(seed), sample) for sample in range(count)]


def load(
    model: Any = MODEL,
    *,
    guide: str | Path | Circuit | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
) -> Painter:
    """Load an unconditional diffusion model with its guide.

    Args:
        model: a hub id, a folder or a diffusers pipeline.
        guide: a folder, a hub id, a circuit, or "none". By default the model's bundled guide.
        dtype: by default bfloat16 where the hardware multiplies it natively, else float32.
    """
    return Painter(Diffusion.load(model, device, dtype), guide)

"""Runs methods on cases, keeping each batch on disk so that a stopped run resumes."""

import hashlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from eval.inpainting.baselines import Task
from eval.inpainting.cases import Cases
from eval.inpainting.metrics import Lpips
from pc_core.files import digest, read_tensors, write_tensors
from tiramisu.diffusion import Diffusion
from tiramisu.noise import Noise, levels

BATCH = 16


class Method(NamedTuple):
    """`fill` takes a task and `settings`; among them, `top` and `spacing` go to `levels`.

    Attributes:
        grid: the values that tuning tries for each setting.
        guide: identifies the circuit, if it uses one.
    """

    name: str
    fill: Callable[..., Tensor]
    settings: dict[str, Any]
    grid: dict[str, list[Any]]
    guide: str = ""


class Outcome(NamedTuple):
    """The `images` as they would be saved, and the U-Net's `calls` for each."""

    images: Tensor
    calls: float


@dataclass
class Runner:
    diffusion: Diffusion
    steps: int
    folder: Path
    lpips: Lpips

    def fill(self, method: Method, cases: Cases) -> Tensor:
        """Return bytes [N, 3, H, W]. No method sees the pixels under a hole."""
        settings = dict(method.settings)
        path = levels(self.diffusion, self.steps, settings.pop("top"), *settings.pop("spacing", ()))
        noise = Noise(cases.seeds.tolist(), self.diffusion.shape, self.diffusion.device)
        task = Task(self.diffusion, cases.images * ~cases.holes, cases.holes, path, noise)
        filled = task.paste(method.fill(task, **settings)).clamp(-1, 1)
        return ((filled + 1) * 127.5).round().byte()

    def run(self, method: Method, cases: Cases) -> Outcome:
        what = [self.diffusion.fingerprint, str(self.diffusion.unet.dtype), self.steps]
        what += [method.name, method.guide, sorted(method.settings.items())]
        parts = []
        starts = range(0, len(cases.images), BATCH)
        for start in tqdm(starts, desc=method.name, leave=False, disable=None):
            batch = cases.rows(slice(start, start + BATCH))
            content = hashlib.sha256(b"".join(part.cpu().numpy().tobytes() for part in batch))
            path = self.folder / "batches" / f"{digest([what, content.hexdigest()])}.safetensors"
            if not path.exists():
                before = self.diffusion.calls
                images = self.fill(method, batch)
                calls = torch.tensor(self.diffusion.calls - before)
                write_tensors(path, {"images": images, "calls": calls})
            parts.append(read_tensors(path))
        images = torch.cat([part["images"] for part in parts]).to(self.diffusion.device)
        return Outcome(images / 127.5 - 1, sum(int(part["calls"]) for part in parts) / len(images))

    def tune(self, method: Method, cases: Cases) -> Method:
        """Choose the settings one at a time, by mean LPIPS."""

        def score(settings: dict[str, Any]) -> float:
            images = self.run(method._replace(settings=settings), cases).images
            mean = float(self.lpips(images, cases.images).mean())
            print(f"{method.name} {settings}: {mean:.4f}", file=sys.stderr, flush=True)
            return mean

        best = method.settings
        for name, values in method.grid.items():
            best = min((best | {name: value} for value in values), key=score)
        return method._replace(settings=best)

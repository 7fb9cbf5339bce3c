"""`distill`: gather images, cluster the teacher's features of them, and fit a circuit by EM."""

import math
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pc_core import Circuit, GridGaussian, Product, Sum
from pc_core.files import CONFIG, as_options
from pc_core.processes import ALONE, Processes, together
from pc_core.shards import prepare_output
from tiramisu.diffusion import Diffusion
from tiramisu.distillation.corpus import Corpus, gather
from tiramisu.outputs import validate_writable
from tiramisu.settings import Distilling, parse_options
from tiramisu.view import View, principal_axes

# A full covariance over more coefficients than the images can support fits worse than none.
_IMAGES_FOR_A_COEFFICIENT = 32
# A unit needs this many images before its own mean counts as much as the common one.
_SMOOTHING = 1000


def distill(
    model: Any,
    output: str | Path,
    *,
    images: str | Path | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    progress: bool = True,
    distributed: bool = True,
    **options: int,
) -> Circuit:
    """Distil a guide from a diffusion model, save it in `output`, and return it.

    Calling it again resumes. The samples stay in `output/work`, and serve again for more `samples`
    or other `latents`.

    Args:
        model: a hub id, a folder or a diffusers pipeline.
        images: a folder of pictures to fit, in place of the model's own samples.
        distributed: under `accelerate launch`, all processes make this call and share the work.
        options: the fields of `Distilling`.
    """
    with together(distributed) as processes:
        settings, output = parse_options(Distilling, options), Path(output)
        if ".." in output.parts:
            # After a directory that does not exist yet, `..` would hide the output's contents.
            output = output.resolve()
        processes.require_same(options=asdict(settings))
        work = prepare_output(output, "circuit", processes)
        processes.on_first(lambda: validate_writable(output / CONFIG))
        diffusion = Diffusion.load(model, device, dtype)
        folder = None if images is None else Path(images)
        shown = progress and processes.first
        corpus = gather(diffusion, work, folder, settings, shown, processes)
        circuit = fit_guide(corpus, settings, shown, processes)
        words = ["tiramisu", "distill", diffusion.name, "-o", "FOLDER"]
        words += [] if folder is None else ["--images", folder.name]
        words += as_options(asdict(settings))
        circuit.metadata |= {
            "model": diffusion.name,
            "weights": diffusion.fingerprint,
            "command": shlex.join(words),
        }
        processes.on_first(lambda: circuit.save(output))
        return circuit


def fit_guide(
    corpus: Corpus, settings: Distilling, progress: bool, processes: Processes = ALONE
) -> Circuit:
    """Return a mixture of products, with a `GridGaussian` for each of the rotated channels."""
    channels, *grid = shape = tuple(corpus.train.shape[1:])
    view, cells = View(shape, 1, principal_axes(corpus.train)), math.prod(grid)
    train, held_out = view.of(corpus.train), view.of(corpus.held_out)
    processes.copy_first([view.rotation, train, held_out])  # machines may round differently
    coarse = min(max(1, len(train) // _IMAGES_FOR_A_COEFFICIENT), cells)
    start = np.zeros((settings.latents, cells)), np.ones(grid), np.eye(coarse)
    leaves = [GridGaussian(range(c * cells, (c + 1) * cells), *start) for c in range(channels)]
    circuit = Circuit(Sum([Product(leaves)]), shape=shape).to(train.device)
    if settings.latents > 1 and processes.first:
        circuit.distill(train, corpus.features, seed=settings.seed, progress=progress)
    history = circuit.fit(
        train,
        held_out,
        epochs=settings.epochs,
        batch_size=None,
        smoothing=_SMOOTHING,
        tolerance=1e-4 * train.shape[1],
        progress=progress,
        distributed=processes.size > 1,
    )
    circuit.metadata = {
        "block": corpus.block,
        "rotation": view.rotation.tolist(),
        "training_images": len(train),
        "held_out_log_prob": round(max(history) / train.shape[1], 4),
    }
    return circuit

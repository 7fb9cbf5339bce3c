"""Denoising, steered by a circuit."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from tiramisu.diffusion import Diffusion
from tiramisu.guide import Guide, Posteriors
from tiramisu.known import Known
from tiramisu.noise import Noise, Solver, levels
from tiramisu.settings import Steering

# For a side of 32. The circuit supplies what is coarser than the first level, so a guided run
# starts low; the levels under the last one change nothing that shows.
GUIDED_TOP, UNGUIDED_TOP, _BOTTOM = 3.0, 20.0, 0.05
# Most steps go to the high levels, where a fill is decided, with more fresh noise than DDPM's.
_SPACING, _ETA = 3, 1.5
# The geometric mean gives the circuit this share, 1 - alpha, on this share of the steps.
CIRCUIT_SHARE, MIXED_STEPS = 0.17, 0.2


@torch.inference_mode()
def fill(
    diffusion: Diffusion, guide: Guide | None, known: Known, noise: Noise, steering: Steering
) -> Tensor:
    """Return images that agree with what is `known`."""
    guide = guide if steering.strength else None
    circuit = guide and Posteriors(guide, known)
    top = steering.start_noise or (GUIDED_TOP if guide else UNGUIDED_TOP) * diffusion.enlargement
    path = levels(diffusion, steering.steps, top, min(top, _BOTTOM), _SPACING)

    def draw() -> Tensor:
        return guide.view.calmed(noise()) if guide else noise()

    start = circuit.guess() if circuit else known.paste(torch.zeros_like(known.values))
    z, solver = start + path[0].sigma * draw(), Solver(_ETA, draw)
    mixed = math.ceil(MIXED_STEPS * steering.steps) if steering.method == "geometric" else 0
    for number, (now, then) in enumerate(pairwise(path)):
        clean = diffusion.denoise(z, now)
        if circuit and steering.method == "correction":
            clean = diffusion.clipped(clean + steering.strength * circuit.correction(z, now.sigma))
        clean = known.paste(clean)
        following = solver.advance(z, clean, now, then)
        if circuit and number < mixed:
            # Added after the step, the mixed estimate keeps the denoiser's own epsilon.
            share = steering.strength * CIRCUIT_SHARE
            following = following + share * circuit.disagreement(z, now.sigma, clean)
        z = following
    return known.paste(z)

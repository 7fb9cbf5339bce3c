"""What the diffusion model gives: samples, and features of an image."""

import math
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from tiramisu.diffusion import Diffusion
from tiramisu.noise import Noise, Solver, levels

_TOP_SIGMA = 80.0
_FEATURE_SIGMA, _FEATURE_GRID = 0.1, 2


@torch.inference_mode()
def sample(diffusion: Diffusion, noise: Noise, steps: int) -> Tensor:
    path, solver = levels(diffusion, steps, _TOP_SIGMA * diffusion.enlargement), Solver(0.0, noise)
    z = math.hypot(1, path[0].sigma) * noise()
    for now, then in pairwise(path):
        z = solver.advance(z, diffusion.denoise(z, now), now, then)
    return z


@torch.inference_mode()
def features(diffusion: Diffusion, clean: Tensor, noise: Noise) -> Tensor:
    """Return [N, F]: the U-Net's innermost activations on a slightly noisy copy, pooled."""
    level = levels(diffusion, 1, _FEATURE_SIGMA)[0]
    seen: list[Tensor] = []
    innermost = diffusion.unet.up_blocks[0]
    with innermost.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        diffusion.denoise(clean + level.sigma * noise(), level)
    return adaptive_avg_pool2d(seen[0].float(), _FEATURE_GRID).flatten(1)

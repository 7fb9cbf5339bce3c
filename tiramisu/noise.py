"""Noise levels, noise, and the step from one level to the next."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pc_core.random import make_generator
from tiramisu.diffusion import Diffusion, Level

CLEAN = Level(-1, 0.0)


class Noise:
    """Standard normal images. Each row has a generator of its own, so batching changes nothing."""

    def __init__(self, seeds: Sequence[int], shape: Sequence[int], device: torch.device) -> None:
        self._generators = [make_generator(seed, torch.device("cpu")) for seed in seeds]
        self._shape, self._device = tuple(shape), device

    def __call__(self) -> Tensor:
        rows = [torch.randn(self._shape, generator=generator) for generator in self._generators]
        return torch.stack(rows).to(self._device)


def levels(
    diffusion: Diffusion, steps: int, top: float, bottom: float = 0.0, power: float = 7
) -> list[Level]:
    """Return `steps` distinct levels from about sigma = `top` down to `bottom`, and then CLEAN.

    They are evenly spaced in sigma^(1/power), as in Karras et al. (2022).
    """
    roots = diffusion.sigmas ** (1 / power)
    if not 1 <= steps <= len(roots):
        raise ValueError(f"steps must be from 1 to {len(roots)}, not {steps}")
    ends = torch.tensor([bottom, top], dtype=roots.dtype).pow(1 / power).clamp(roots[0], roots[-1])
    wanted = torch.linspace(float(ends[1]), float(ends[0]), steps).flip(0)
    nearest = (wanted[:, None] - roots).abs().argmin(1)
    # Where the schedule is coarser than the spacing, levels move up to the next free timestep.
    order = torch.arange(steps)
    timesteps = (nearest - order).cummax(0).values.clamp(0, len(roots) - steps) + order
    return [*(Level(t, float(diffusion.sigmas[t])) for t in timesteps.flip(0).tolist()), CLEAN]


class Solver:
    """Takes second-order steps, as DPM-Solver++(2M) does (Lu et al., 2022).

    First-order steps lose variance, which shows as blur when there are only twenty of them.

    Args:
        eta: how fast fresh noise replaces the old: 0 is DDIM, and 1 is DDPM.
    """

    def __init__(self, eta: float, noise: Callable[[], Tensor]) -> None:
        self._eta, self._noise = eta, noise
        self._earlier: tuple[Tensor, float] | None = None

    def advance(self, z: Tensor, clean: Tensor, now: Level, then: Level) -> Tensor:
        if then == CLEAN:
            return clean
        earlier, stride = self._earlier, math.log(now.sigma / then.sigma)
        self._earlier = clean, stride
        if earlier is not None:
            # A stride far longer than the last would carry the trend too far.
            clean = clean + (clean - earlier[0]) * min(stride / (2 * earlier[1]), 1.0)
        kept = math.exp(-stride * self._eta**2)
        z = clean.lerp(z, kept * then.sigma / now.sigma)
        return z + then.sigma * math.sqrt(1 - kept**2) * self._noise() if self._eta else z

"""Published ways to inpaint with an unconditional model, on the product's own denoiser.

Papers state them for x_t, which is z * sqrt(alpha_bar); `_root` converts.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from tiramisu.diffusion import Diffusion, Level
from tiramisu.noise import Noise

_COPAINT_STEPS, _COPAINT_TRIES, _COPAINT_PULL = 2, 3, 1e-4


class Task(NamedTuple):
    """`known` [N, C, H, W] is zero inside `hole` [N, 1, H, W]."""

    diffusion: Diffusion
    known: Tensor
    hole: Tensor
    path: list[Level]
    noise: Noise

    def start(self) -> Tensor:
        return self.noise() / _root(self.path[0])

    def paste(self, images: Tensor, sigma: float = 0.0) -> Tensor:
        return images.where(self.hole, self.known + sigma * self.noise() if sigma else self.known)

    def squared_error(self, clean: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        return ((clean - self.known[rows]) * ~self.hole[rows]).square().sum((1, 2, 3))


def _root(level: Level) -> float:
    return 1 / math.hypot(1, level.sigma)


def _ddim(
    clean: Tensor, epsilon: Tensor, now: Level, then: Level, eta: float, noise: Noise
) -> Tensor:
    """Return z at the level `then`, by DDIM; `eta` = 0 adds no noise, and 1 is DDPM."""
    fresh = eta * math.sqrt(1 - (then.sigma / now.sigma) ** 2)
    kept = clean + then.sigma * math.sqrt(1 - fresh**2) * epsilon
    return kept + then.sigma * fresh * noise() if fresh else kept


def _partly_fresh(task: Task, epsilon: Tensor, eta: float) -> Tensor:
    """DDNM and DDRM define eta as the share of all the noise, and not of DDPM's."""
    return math.sqrt(1 - eta**2) * epsilon + eta * task.noise()


def ddnm(task: Task, eta: float) -> Tensor:
    """Wang, Yu and Zhang (2023): paste the known pixels into each clean estimate."""
    z = task.start()
    for now, then in pairwise(task.path):
        clean = task.diffusion.denoise(z, now)
        z = task.paste(clean) + then.sigma * _partly_fresh(task, (z - clean) / now.sigma, eta)
    return z


def ddrm(task: Task, eta: float) -> Tensor:
    """Kawar et al. (2022): the known pixels, with fresh noise, replace those of each step."""
    z = task.paste(task.start(), task.path[0].sigma)
    for now, then in pairwise(task.path):
        clean = task.diffusion.denoise(z, now)
        z = clean + then.sigma * _partly_fresh(task, (z - clean) / now.sigma, eta)
        z = task.paste(z, then.sigma)
    return z


def repaint(task: Task, repeats: int) -> Tensor:
    """Lugmayr et al. (2022): take each step several times, adding its noise back in between."""
    z = task.start()
    for now, then in pairwise(task.path):
        for again in range(repeats if then.sigma else 1):
            if again:
                z = z + math.sqrt(now.sigma**2 - then.sigma**2) * task.noise()
            z = task.paste(z, now.sigma)
            clean = task.diffusion.denoise(z, now)
            z = _ddim(clean, (z - clean) / now.sigma, now, then, 1.0, task.noise)
    return z


def dps(task: Task, zeta: float) -> Tensor:
    """Chung et al. (2023): follow the gradient of the error's norm through the U-Net."""
    z = task.start()
    for now, then in pairwise(task.path):
        clean = task.diffusion.denoise(z.requires_grad_(), now)
        (gradient,) = torch.autograd.grad(task.squared_error(clean).sqrt().sum(), z)
        z, clean = z.detach(), clean.detach()
        z = _ddim(clean, (z - clean) / now.sigma, now, then, 1.0, task.noise)
        if then.sigma:
            z = z - zeta * gradient / (_root(now) * _root(then))
    return z


def copaint(
    task: Task,
    rate: float,
    eta: float,
    mix: Callable[[int, Tensor, Tensor], Tensor] = lambda _, z, clean: clean,
) -> Tensor:
    """Zhang et al. (2023): before each step, move z so that its clean estimate fits what is known.

    `mix` may change that estimate, given the step's number and z.
    """
    z = task.start()
    for number, (now, then) in enumerate(pairwise(task.path)):
        z, clean = _descend(task, z, now, rate / _root(now))
        z = _ddim(mix(number, z, clean), (z - clean) / now.sigma, now, then, eta, task.noise)
    return z


def _descend(task: Task, origin: Tensor, level: Level, rate: float) -> tuple[Tensor, Tensor]:
    """A row whose loss would rise halves its rate and tries again, without the other rows."""

    def evaluate(z: Tensor, rows: Tensor, to_beat: Tensor | float, again: bool) -> list[Tensor]:
        z = z.detach().requires_grad_(again)
        clean = task.diffusion.denoise(z, level)
        moved = ((z - origin[rows]) * _root(level)).square().sum((1, 2, 3))
        loss = task.squared_error(clean, rows) + _COPAINT_PULL * moved
        needed = again and (loss <= to_beat).any()
        gradient = torch.autograd.grad(loss.sum(), z)[0] if needed else torch.zeros_like(z)
        return [z.detach(), clean.detach(), loss.detach(), gradient]

    every = torch.arange(len(origin), device=origin.device)
    z, clean, loss, gradient = state = evaluate(origin.clone(), every, math.inf, True)
    rates = torch.full((len(z), 1, 1, 1), rate, device=z.device)
    for left in reversed(range(_COPAINT_STEPS)):
        rows = every
        for _ in range(_COPAINT_TRIES):
            trial = evaluate(z[rows] - rates[rows] * gradient[rows], rows, loss[rows], left > 0)
            better = trial[2] <= loss[rows]
            for kept, found in zip(state, trial, strict=True):
                kept[rows[better]] = found[better]
            rows = rows[~better]
            if not len(rows):
                break
            rates[rows] /= 2
    return z, clean


def resampling(task: Task, particles: int) -> Tensor:
    """Trippe et al. (2023): keep the particles that best predict the next noisy known pixels."""
    noisy = [task.known]
    for now, then in reversed(list(pairwise(task.path))):
        noisy.insert(0, noisy[0] + math.sqrt(now.sigma**2 - then.sigma**2) * task.noise())
    z = torch.stack([task.start() for _ in range(particles)])
    images = torch.arange(len(task.known), device=z.device)
    for number, (now, then) in enumerate(pairwise(task.path)):
        z = z.where(task.hole, noisy[number])
        clean = torch.stack([task.diffusion.denoise(particle, now) for particle in z])
        ratio = (then.sigma / now.sigma) ** 2
        mean, variance = clean.lerp(z, ratio), then.sigma**2 * (1 - ratio)
        errors = ((mean - noisy[number + 1]) * ~task.hole).square().sum((2, 3, 4))
        if not variance:
            break
        # Systematic resampling, with each image's offset taken from its own noise.
        offset = torch.special.ndtr(task.noise()[:, 0, 0, :1])
        points = (torch.arange(particles, device=z.device) + offset) / particles
        cumulative = (errors.T / (-2 * variance)).softmax(1).cumsum(1).contiguous()
        chosen = torch.searchsorted(cumulative, points).clamp(max=particles - 1).T
        z = mean[chosen, images] + variance**0.5 * torch.stack([task.noise() for _ in z])
    return mean[errors.argmin(0), images]

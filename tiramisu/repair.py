"""A photo's hole, filled window by window."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate, max_pool2d

from tiramisu.diffusion import Diffusion
from tiramisu.known import Known
from tiramisu.metadata import strip_metadata
from tiramisu.palettes import PALETTE_MODES, remove_hidden_colors
from tiramisu.pictures import Canvas, resized, with_channels
from tiramisu.windows import Window

# A pixel of the model's is left for it to fill if more than this share of it is hole.
_HOLE_SHARE = 0.25


class Repair:
    """Fills a copy of `picture`. Nothing under the hole is ever read."""

    def __init__(self, diffusion: Diffusion, picture: Image.Image, hole: np.ndarray) -> None:
        self._diffusion, self._hole = diffusion, hole.copy()
        picture = strip_metadata(picture.copy())
        if picture.mode in PALETTE_MODES and hole.any():
            remove_hidden_colors(picture, hole)
        self.canvas = Canvas(picture, hole)

    def _read(self, window: Window) -> tuple[Tensor, Tensor]:
        return self.canvas.read(window.frame), torch.tensor(self._hole[None, *window.frame.slices])

    def evidence(self, window: Window) -> Known:
        diffusion, (values, hole) = self._diffusion, self._read(window)
        # Resampling and encoding both spread what lies in the hole, so it is given a plain fill.
        colours = resized(smooth_fill(values[: self.canvas.colours], ~hole), diffusion.size)
        pixels = with_channels(colours, diffusion.channels).clamp(-1, 1)
        small = adaptive_avg_pool2d(hole.float(), diffusion.size[::-1])
        cells = max_pool2d(small[None].to(diffusion.device), diffusion.scale) > _HOLE_SHARE
        return Known(diffusion.encode(pixels[None].to(diffusion.device)), cells)

    def write(self, window: Window, pixels: Tensor) -> None:
        """Put the model's `pixels` into the hole, shifted so that they meet its edge."""
        values, hole = self._read(window)
        made, colours = torch.zeros_like(values), self.canvas.colours
        if hole.all():
            made[colours:] = 1  # nothing to interpolate from: opaque, and gray from black ink
        made[:colours] = resized(with_channels(pixels.cpu(), colours), window.frame.size)
        made += smooth_fill(values.sub_(made), ~hole)
        core = window.core.within(window.frame).slices
        self.canvas.write(window.core, made[:, *core], self._hole[window.core.slices])
        self._hole[window.core.slices] = False


def smooth_fill(values: Tensor, weight: Tensor) -> Tensor:
    """Interpolate `values` [C, H, W] wherever `weight` [1, H, W] is 0, through a pyramid."""
    known, (rows, columns) = weight > 0, values.shape[1:]
    if known.all() or not known.any():
        return values * known
    half = (rows + 1) // 2, (columns + 1) // 2
    share = adaptive_avg_pool2d(weight.float(), half)
    means = adaptive_avg_pool2d(values * weight, half) / share.where(share > 0, 1)
    coarse = interpolate(smooth_fill(means, share)[None], (rows, columns), mode="bilinear")[0]
    return values.where(known, coarse)

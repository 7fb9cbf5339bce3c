"""Super-resolution, window by window."""

import math

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, pad

from pc_core.checks import validate_integer
from tiramisu.diffusion import Diffusion
from tiramisu.known import Known
from tiramisu.metadata import strip_metadata
from tiramisu.pictures import Canvas, resized, with_channels
from tiramisu.windows import Window, tiles

MOST_WINDOWS = 4096
# Enough halvings of the offset's interval to resolve a 16-bit level.
_BISECTION_STEPS = 20


class Enlargement:
    """Each pixel of `picture` is the known average of a block of the result.

    Attributes:
        windows: in the pixels of `picture`.
    """

    def __init__(self, diffusion: Diffusion, picture: Image.Image, factor: int) -> None:
        validate_integer("factor", factor, 2)
        width, height = diffusion.size
        if diffusion.autoencoder is not None:
            raise ValueError("super-resolution needs a model of pixels, and this one has latents")
        if width % factor or height % factor:
            raise ValueError(f"the factor must divide the model's size, {width}x{height}")
        self._diffusion, self._factor, self._source = diffusion, factor, Canvas(picture)
        self._size = width // factor, height // factor
        if math.prod(picture.size) > MOST_WINDOWS * math.prod(self._size):
            raise ValueError(
                f"the result would be too large for a model of {width}x{height}: the limit is "
                f"{MOST_WINDOWS * width * height:,} pixels"
            )
        self.windows = tiles(picture.size, self._size)
        larger = picture.width * factor, picture.height * factor
        self.canvas = Canvas(strip_metadata(picture.resize(larger, Image.Resampling.NEAREST)))

    def evidence(self, window: Window) -> Known:
        colours = self._source.read(window.frame)[: self._source.colours]
        width, height = window.frame.size
        lacking = 0, self._size[0] - width, 0, self._size[1] - height
        small = pad(with_channels(colours, self._diffusion.channels), lacking, "replicate")
        values = interpolate(small[None].to(self._diffusion.device), scale_factor=self._factor)
        return Known(values, torch.ones_like(values[:, :1], dtype=torch.bool), self._factor)

    def write(self, window: Window, pixels: Tensor) -> None:
        small, frame = self._source.read(window.frame), window.frame.times(self._factor)
        (width, height), colours = frame.size, self._source.colours
        made = resized(small, frame.size)
        made[:colours] = with_channels(pixels.cpu(), colours)[:, :height, :width]
        # Alpha, and colour that a grey model lacks, get their averages too.
        made = match_block_means(made, small, self._factor)
        core = window.core.times(self._factor)
        self.canvas.write(core, made[:, *core.within(frame).slices])


def match_block_means(values: Tensor, means: Tensor, factor: int) -> Tensor:
    """Return the values in [-1, 1] nearest to `values` whose blocks average to `means`.

    They are `clamp(values + offset)` with one offset for each block, which bisection finds.

    Args:
        values: [channels, rows * factor, columns * factor].
        means: [channels, rows, columns], in [-1, 1].
    """

    def apply_offsets(offsets: Tensor) -> Tensor:
        return (values + interpolate(offsets[None], scale_factor=factor)[0]).clamp(-1, 1)

    offsets = torch.zeros_like(means)
    step = 1 + float(values.abs().max())
    for _ in range(_BISECTION_STEPS):
        step /= 2
        offsets += step * (means - avg_pool2d(apply_offsets(offsets), factor)).sign()
    return apply_offsets(offsets)

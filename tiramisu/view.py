"""What a circuit sees of the denoiser's space."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from pc_core.circuits.leaves.grid import cosines

# The share taken off the longest waves, and how far that reaches, in half periods to a side.
_CALM, _FIRST_REACH, _OTHER_REACH = 0.5, 1.5, 3.5


@dataclass(frozen=True)
class View:
    """Averages over squares of side `block`, with the channels turned by an orthogonal `rotation`.

    Both keep independent noise independent, and the rotation leaves little between the channels.

    Attributes:
        shape: (channels, rows, columns) of the view.
    """

    shape: tuple[int, ...]
    block: int
    rotation: Tensor

    def of(self, images: Tensor) -> Tensor:
        """Return the circuit's rows [N, D]."""
        return (self.rotation @ avg_pool2d(images, self.block).flatten(2)).flatten(1)

    def enlarged(self, rows: Tensor) -> Tensor:
        """Return smooth images with about that view."""
        small = (self.rotation.T @ rows.unflatten(1, (self.shape[0], -1))).view(-1, *self.shape)
        if self.block == 1:
            return small
        return interpolate(small, scale_factor=self.block, mode="bicubic")

    def calmed(self, noise: Tensor) -> Tensor:
        """Return `noise` with less in its longest waves, and less still in those of hue.

        The U-Net takes such waves for content, and would trade the likeliest colours for them.
        """
        turned = torch.einsum("ij,njhw->nihw", self.rotation, noise)
        rows, columns = (_blurs(side, len(self.rotation), noise.device) for side in noise.shape[2:])
        return noise - _CALM * torch.einsum("ij,nihw->njhw", self.rotation, rows @ turned @ columns)

    def noise(self, hole: Tensor) -> Tensor:
        """Return [N, cells]: the deviation of each cell if the `hole` alone has unit noise."""
        return avg_pool2d(hole.float(), self.block).sqrt().flatten(1) / self.block


@functools.lru_cache(maxsize=4)
def _blurs(side: int, channels: int, device: torch.device) -> Tensor:
    """Return a Gaussian blur [channels, side, side] along one axis."""
    waves, _ = cosines((side,), device)
    reach = waves.new_tensor([_FIRST_REACH] + [_OTHER_REACH] * (channels - 1))
    passed = (torch.arange(side, device=device) / reach[:, None]).square().neg().exp()
    return ((waves.T * passed[:, None]) @ waves).float()


def choose_block(rows: int, columns: int, side: int) -> int:
    """Return the smallest block whose view has at most `side`² cells."""
    for block in range(1, math.gcd(rows, columns) + 1):
        if rows % block == columns % block == 0 and rows * columns <= (side * block) ** 2:
            return block
    raise ValueError(f"no square blocks reduce {columns}x{rows} to a view of side {side}")


def principal_axes(images: Tensor) -> Tensor:
    """Return the rotation that decorrelates the channels; for colour, brightness and two hues."""
    values = images.transpose(0, 1).flatten(1).double()
    axes: Tensor = torch.linalg.eigh(torch.atleast_2d(values.cov())).eigenvectors
    return axes.T.flip(0).float()

"""What is known of a batch of images, in the denoiser's space."""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate


class Known(NamedTuple):
    """`values` [N, C, H, W] are right outside `hole` [N, 1, H, W].

    With a `block` above 1 the hole is everything, and their averages over such squares are right.
    """

    values: Tensor
    hole: Tensor
    block: int = 1

    def paste(self, images: Tensor) -> Tensor:
        """Return the nearest images that agree with what is known."""
        if self.block == 1:
            return images.where(self.hole, self.values)
        errors = avg_pool2d(self.values - images, self.block)
        return images + interpolate(errors, scale_factor=self.block)

"""CMYK as the model's RGB, with the channels that are needed to restore the inks."""

import torch
from torch import Tensor

_EPSILON = 1 / 255


def convert_from_cmyk(inks: Tensor) -> Tensor:
    """Map `inks` [4, H, W] to [7, H, W]: RGB, black's share of the gray component, and CMY.

    All values are in [0, 1]. RGB is (1 - CMY)(1 - K), as in Pillow.
    """
    cmy, black = inks.split(3)
    rgb = (1 - cmy) * (1 - black)
    black_share = (black + _EPSILON) / (1 - rgb.amax(0) + _EPSILON)
    return torch.cat([rgb, black_share, cmy])


def convert_to_cmyk(channels: Tensor) -> Tensor:
    """Invert `convert_from_cmyk`. CMY matters only near solid black, where RGB cannot show it."""
    rgb, black_share, cmy = channels.split([3, 1, 3])
    black = (black_share * (1 - rgb.amax(0) + _EPSILON) - _EPSILON).clamp(0, 1)
    transmittance = (rgb + _EPSILON * (1 - cmy)) / (1 - black + _EPSILON)
    return torch.cat([1 - transmittance.clamp(0, 1), black])

"""What filling and distilling are asked to do. Imports nothing heavy: the command line reads it."""

import math
from dataclasses import asdict, dataclass, fields
from numbers import Real
from typing import Any

from pc_core.checks import validate_integer

MODEL = "google/ddpm-cifar10-32"
METHODS = "correction", "geometric"
MOST_SAMPLES, _LARGEST_VIEW, _MOST_LATENTS = 1024, 64, 1024


@dataclass(frozen=True)
class Steering:
    """The options of `inpaint`, `fuse` and `upscale`.

    Attributes:
        steps: the calls of the U-Net.
        strength: how hard the circuit steers; 0 leaves it out.
        method: "correction", or "geometric" for the geometric mean.
        start_noise: the standard deviation of the noise on the circuit's first guess. More gives
            more varied fills. By default 3 for a side of 32, and in proportion to the side.
    """

    steps: int = 20
    strength: float = 1.0
    method: str = "correction"
    start_noise: float | None = None

    def __post_init__(self) -> None:
        validate_integer("steps", self.steps, 1)
        if not (isinstance(self.strength, Real) and 0 <= self.strength <= 4):
            raise ValueError(f"strength must be from 0 to 4, not {self.strength!r}")
        if self.method not in METHODS:
            raise ValueError(f"method must be {' or '.join(METHODS)}, not {self.method!r}")
        noise = self.start_noise
        if noise is not None and not (isinstance(noise, Real) and 0 < noise < math.inf):
            raise ValueError(f"start_noise must be a number above 0, not {noise!r}")


@dataclass(frozen=True)
class Distilling:
    """The options of `tiramisu.distill`; docs/image-guides.md says how to choose them."""

    samples: int = 2048
    steps: int = 12
    batch_size: int = 32
    view: int = 32
    latents: int = 16
    epochs: int = 20
    seed: int = 0

    def __post_init__(self) -> None:
        most = {"view": _LARGEST_VIEW, "latents": _MOST_LATENTS}
        for name, value in asdict(self).items():
            validate_integer(name, value, 0 if name == "seed" else 1, most.get(name, math.inf))


def parse_options[T: (Steering, Distilling)](config_class: type[T], options: dict[str, Any]) -> T:
    """Build a `config_class` from keyword arguments.

    Raises:
        ValueError: if a key of `options` is not a field of `config_class`, or a value is invalid.
    """
    field_names = [field.name for field in fields(config_class)]
    if unknown_names := [name for name in options if name not in field_names]:
        raise ValueError(
            f"unknown argument {', '.join(map(repr, unknown_names))}; "
            f"the options are {', '.join(field_names)}"
        )
    return config_class(**options)

"""Models whose parameters are those of one circuit, read in another way."""

from pathlib import Path
from typing import ClassVar, Self

import torch
from torch import nn

from pc_core.circuits.circuit import Circuit
from pc_core.files import interpreting


class CircuitModel(nn.Module):
    """Holds its parameters in the circuit `base`."""

    kind: ClassVar[str]
    base: Circuit

    @property
    def column_names(self) -> tuple[str, ...] | None:
        """The names by which the columns of data frames are matched, if any."""
        return self.base.column_names

    def save(self, folder: str | Path) -> None:
        """Write `config.json` and the weights into `folder`, atomically."""
        self.base.save(folder, kind=self.kind)

    @classmethod
    def load(cls, source: str | Path, device: str | torch.device | None = None) -> Self:
        """Load from a folder or a hub id, by default onto CUDA if any."""
        base = Circuit.load(source, device, kind=cls.kind)
        with interpreting(source, cls.kind):
            return cls(base)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base!r})"

"""The circuit that guides a diffusion model, and its posteriors for a batch."""

import functools
import shlex
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from pc_core import Circuit
from pc_core.circuits.denoising import GridMixture, Pattern
from pc_core.files import CONFIG, read_json
from tiramisu.known import Known
from tiramisu.view import View

if TYPE_CHECKING:
    from tiramisu.diffusion import Diffusion

BUNDLED = Path(__file__).parent / "bundled"
_PATTERNS_KEPT = 8


class Guide:
    """A circuit over a `view`, which remembers its factorisations for the last few masks."""

    def __init__(self, circuit: Circuit) -> None:
        if not {"block", "rotation", "weights"} <= circuit.metadata.keys():
            raise ValueError("the circuit is not a guide; `tiramisu distill` makes one")
        self.circuit, self._mixture = circuit, GridMixture(circuit)
        device = circuit.categories.device
        rotation = torch.tensor(circuit.metadata["rotation"], dtype=self._mixture.dtype).to(device)
        self.view = View(circuit.shape, circuit.metadata["block"], rotation)
        self.pattern = functools.lru_cache(_PATTERNS_KEPT)(self._pattern)
        cells = circuit.shape[1] * circuit.shape[2]
        self.prior = self._pattern((1 / self.view.block,) * cells, 1).given(
            torch.zeros(1, len(circuit.categories), device=device)
        )

    def _pattern(self, noise: tuple[float, ...], block: int) -> Pattern:
        """Prepare for that noise in each cell, and known averages over `block`² cells."""
        device = self.view.rotation.device
        channels_in_leaf = self._mixture.mean.shape[2] // len(noise)
        deviations = torch.tensor(noise * channels_in_leaf, device=device)
        if block == 1:
            return Pattern(self._mixture, deviations)
        units = torch.eye(len(deviations), device=device).unflatten(1, (-1, *self.view.shape[1:]))
        return Pattern(self._mixture, deviations, avg_pool2d(units, block).flatten(1).T)


class Posteriors:
    """The guide, given what is `known`. Rows with the same hole share one factorisation."""

    def __init__(self, guide: Guide, known: Known) -> None:
        self._guide, self._known, view = guide, known, guide.view
        noise = view.noise(known.hole)
        if known.block > 1 and view.block % known.block == 0:
            noise = torch.zeros_like(noise)
        elif known.block > 1 and known.block % view.block:
            raise ValueError(
                f"the factor must divide the guide's block, {view.block}, or be a multiple of it"
            )
        groups: dict[tuple[float, ...], list[int]] = {}
        for row, deviations in enumerate(noise.tolist()):
            groups.setdefault(tuple(deviations), []).append(row)
        rows, block = view.of(known.values), max(1, known.block // view.block)
        self._parts = [guide.pattern(key, block).given(rows[own]) for key, own in groups.items()]
        self._sizes = [len(own) for own in groups.values()]
        self._order = torch.tensor([row for own in groups.values() for row in own]).to(rows.device)
        self._back = self._order.argsort()

    def guess(self) -> Tensor:
        """Return E[image | known]."""
        rows = torch.cat([part.mean() for part in self._parts])[self._back]
        return self._known.paste(self._guide.view.enlarged(rows))

    def correction(self, z: Tensor, sigma: float) -> Tensor:
        """Return E[image | z, known, unit] - E[image | z, unit], averaged over p(unit | z, known).

        With other weights in the second term the circuit would also repaint contrast and texture,
        which the U-Net does better.
        """
        view, (informed, weights) = self._guide.view, self._denoised(z, sigma)
        return view.enlarged(informed - self._guide.prior.denoise(view.of(z), sigma, weights)[0])

    def disagreement(self, z: Tensor, sigma: float, clean: Tensor) -> Tensor:
        """Return E[image | z, known] - `clean`, in all that the view shows."""
        view = self._guide.view
        return view.enlarged(self._denoised(z, sigma)[0] - view.of(clean))

    def _denoised(self, z: Tensor, sigma: float) -> tuple[Tensor, Tensor]:
        noisy = self._guide.view.of(z.where(self._known.hole, self._known.values))
        groups = zip(self._parts, noisy[self._order].split(self._sizes), strict=True)
        means, weights = zip(*(part.denoise(rows, sigma) for part, rows in groups), strict=True)
        return torch.cat(means)[self._back], torch.cat(weights)[self._back]


def find_guide(guide: str | Path | Circuit | None, diffusion: "Diffusion") -> Guide | None:
    """Return the guide that was asked for; for None, the model's bundled one if it has one."""
    if guide is None:
        for path in sorted(BUNDLED.glob(f"*/{CONFIG}")):
            if read_json(path)["metadata"]["weights"] == diffusion.fingerprint:
                return find_guide(path.parent, diffusion)
        warnings.warn(
            f"{diffusion.name} has no guide, so a fill may not match its surroundings. Make one "
            f"with `tiramisu distill {shlex.quote(diffusion.name)} -o FOLDER`, then use FOLDER as "
            "guide.",
            stacklevel=3,
        )
    if guide is None or guide == "none":
        return None
    circuit = guide if isinstance(guide, Circuit) else Circuit.load(guide, "cpu")
    found = Guide(circuit.to(diffusion.device, torch.float32))
    channels, rows, columns = found.view.shape
    shape = channels, rows * found.view.block, columns * found.view.block
    if shape != diffusion.shape:
        cause = f"it steers a shape of {shape}, and {diffusion.name} has {diffusion.shape}"
    elif circuit.metadata["weights"] != diffusion.fingerprint:
        cause = f"it was distilled from {circuit.metadata.get('model')}, whose weights differ"
    else:
        return found
    raise ValueError(f"the guide is for another model: {cause}")

"""Opens a saved model of any kind."""

from pathlib import Path

import torch

from pc_core.circuits.circuit import Circuit
from pc_core.files import load_config
from pc_core.generating import GeneratingCircuit
from pc_core.hmm import HMM
from pc_core.squared import Squared


def load(
    source: str | Path, device: str | torch.device | None = None
) -> Circuit | HMM | Squared | GeneratingCircuit:
    """Load any model from a folder or a hub id, by default onto CUDA if any."""
    kind = load_config(source).get("kind")
    if kind == "circuit":
        return Circuit.load(source, device)
    for model in Squared, GeneratingCircuit:
        if kind == model.kind:
            return model.load(source, device)
    return HMM.load(source, device)

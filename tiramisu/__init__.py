"""Inpainting with a diffusion model, steered by a probabilistic circuit."""

from typing import TYPE_CHECKING

from pc_core.lazy import defer_imports

if TYPE_CHECKING:
    from tiramisu.distillation.pipeline import distill
    from tiramisu.painter import Painter, load
else:
    __getattr__, __dir__ = defer_imports(__name__)

__all__ = ["Painter", "distill", "load"]

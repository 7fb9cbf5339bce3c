# Read by type checkers, and by `lazy_loader` at run time, which requires relative imports.

from .distillation.pipeline import distill
from .painter import Painter, load

__all__ = ["Painter", "distill", "load"]

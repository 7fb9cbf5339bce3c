# Read by type checkers, and by `lazy_loader` at run time, which requires relative imports.

from .compiler.compiled import CompiledConstraint
from .constraints import (
    Constraint,
    Contains,
    EndsWith,
    Infill,
    InOrder,
    Json,
    Regex,
    Sentences,
    Template,
    Words,
    parse_constraint,
)
from .distillation.pipeline import distill
from .errors import (
    ContextOverflow,
    InvalidArgument,
    InvalidConstraint,
    InvalidInputFile,
    ModelLoadError,
    NoFeasibleToken,
    TooLarge,
    Unsatisfiable,
    UnsupportedConstraint,
    UnsupportedModel,
    UserError,
)
from .model import SteeredModel, load
from .results import Posterior, Result, Step

__all__ = [
    "CompiledConstraint",
    "Constraint",
    "Contains",
    "ContextOverflow",
    "EndsWith",
    "InOrder",
    "Infill",
    "InvalidArgument",
    "InvalidConstraint",
    "InvalidInputFile",
    "Json",
    "ModelLoadError",
    "NoFeasibleToken",
    "Posterior",
    "Regex",
    "Result",
    "Sentences",
    "SteeredModel",
    "Step",
    "Template",
    "TooLarge",
    "Unsatisfiable",
    "UnsupportedConstraint",
    "UnsupportedModel",
    "UserError",
    "Words",
    "distill",
    "load",
    "parse_constraint",
]

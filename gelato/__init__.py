"""Fluent text from a language model, guaranteed to meet a constraint."""

import lazy_loader

# The names are listed in __init__.pyi, and imported at first use: `--help` must not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""Gradient Origin Networks: generative models with no encoder."""

import lazy_loader

# The exports are listed in __init__.pyi. They load on first use, so `gon --help` skips torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

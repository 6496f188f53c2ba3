"""What is built on a GON. The core imports none of it."""

import lazy_loader

# `gon.codec` is an attribute lookup on this package.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["codec"])

"""Discover readable rules for the interactions that mislead a recommender.

The names in `__all__` are the public API. Everything else may change between releases.
"""

import lazy_loader

# __init__.pyi lists the names. Each is imported on first use, so that a command loads only what it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

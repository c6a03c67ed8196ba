"""Fast sparse coding and dictionary learning, with optimality certificates."""

import lazy_loader

__version__ = "0.2.0"

# The public names are declared in __init__.pyi, and are imported lazily on first access.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

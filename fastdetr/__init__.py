"""Fused kernels, an exact batched matcher and a drop-in model for DETR-style detection."""

import lazy_loader

# The public names are listed in __init__.pyi, and load on first use: `fastdetr --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.1.0"

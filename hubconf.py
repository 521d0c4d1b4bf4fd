"""torch.hub's entries. They work from a zip archive, which has no extension built and no symlinks."""

import pathlib as _pathlib
import sys as _sys
import types as _types

dependencies = ["torch", "torchvision", "scipy", "safetensors", "huggingface_hub", "lazy_loader", "tqdm"]

import fastdetr as _fastdetr  # noqa: E402

_package = _pathlib.Path(_fastdetr.__file__).parent
if not (_package / "kernels").is_dir():
    _sys.modules["fastdetr.kernels"] = _kernels = _types.ModuleType("fastdetr.kernels")
    _kernels.__path__ = [str(_package.parent / "kernels")]
    _fastdetr.kernels = _kernels

globals().update({name: getattr(_fastdetr, name) for name in _fastdetr.__all__ if name.startswith("detr_")})

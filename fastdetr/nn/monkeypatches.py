"""Telling PyTorch's and our own functions from those that a user has put in their place."""

import torch


@torch.compiler.assume_constant_result
def is_monkeypatched(function: object) -> bool:
    """Whether the function is defined outside PyTorch and fastdetr. `functools.wraps` does not hide that."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return not home.startswith(("torch.", "torchvision.", "fastdetr."))

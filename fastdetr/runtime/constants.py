"""Small tensors that stay on their device between calls."""

import functools

import torch
from torch import Tensor


def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """An fp32 vector that is copied to the device once, and so not while a CUDA graph is captured."""
    return (
        torch.tensor(values, dtype=torch.float32, device=device)
        if torch.compiler.is_compiling()
        else _kept(values, device)
    )


@functools.lru_cache(maxsize=4096)
def _kept(values: tuple[float, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # it must stay usable for training
        return torch.tensor(values, dtype=torch.float32).to(device, non_blocking=True)

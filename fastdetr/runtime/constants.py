"""Small tensors that stay on their device between calls."""

import functools

import torch
from torch import Tensor

from fastdetr.runtime.capture import is_capturing

_MOST_KEPT = 4096
_Key = tuple[tuple[float, ...], torch.device]
_kept: dict[_Key, Tensor] = {}
# A graph reads these by address for as long as it lives, so they are never dropped.
_read_by_graphs: dict[int, Tensor] = {}


def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Returns the values as an fp32 vector on the device, which the caller must not modify.

    The vector is copied to the device once, so later calls launch nothing and can be captured in a CUDA graph.
    """
    if torch.compiler.is_compiling():
        return torch.tensor(values, dtype=torch.float32, device=device)
    vector = _kept.get((values, device))
    if is_capturing(device):
        if vector is None:  # a graph cannot copy from the host, but it can fill
            filled = functools.partial(torch.full, (), dtype=torch.float32, device=device)
            return torch.stack([filled(value) for value in values])
        _read_by_graphs[id(vector)] = vector
    if vector is None:
        if len(_kept) >= _MOST_KEPT:
            _kept.clear()
        with torch.inference_mode(False):  # it must stay usable for training
            vector = torch.tensor(values, dtype=torch.float32).to(device, non_blocking=True)
        _kept[values, device] = vector
    return vector

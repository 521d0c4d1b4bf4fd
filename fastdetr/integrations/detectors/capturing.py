"""Lets a CUDA graph capture code that was not written for one."""

import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fastdetr.runtime.capture import is_capturing
from fastdetr.runtime.constants import constant

_read_by_graphs: "weakref.WeakKeyDictionary[nn.Module, dict[int, Tensor]]" = weakref.WeakKeyDictionary()


def capturable(model: nn.Module, device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Returns a block for a model's forward pass. It does nothing unless a graph is being captured.

    transformers copies a few numbers to the device in each pass, which a graph cannot do, so they are filled in
    instead. It also keeps anchors and positions in caches that drop old entries, while a graph reads them by address.
    So whatever the block reads and did not make lives as long as `model`. And where an encoder asks whether all its
    values are finite, in order to clamp them, it is told so: an infinity then reaches the loss, and is noticed.
    """
    if not is_capturing(device):
        return contextlib.nullcontext()
    return _Capturing(_read_by_graphs.setdefault(model, {}))


class _Capturing(TorchFunctionMode):
    def __init__(self, kept: dict[int, Tensor]) -> None:
        super().__init__()
        self.kept = kept
        self.made_by = WeakIdKeyDictionary()  # each tensor's function

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.all and len(args) == 1 and self.made_by.get(args[0]) is torch.isfinite:
            return True
        for tensor in _tensors_in([*args, *kwargs.values()]):
            if tensor not in self.made_by and not tensor.requires_grad:
                self.kept[id(tensor)] = tensor
        result = _without_host_copy(func, args, kwargs)
        for tensor in _tensors_in([result]):
            self.made_by[tensor] = func
        return result


def _without_host_copy(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if func is Tensor.__setitem__ and isinstance(args[2], int | float) and _is_one_place(args[1]):
        tensor, index, value = args
        tensor[index].fill_(value)
        return None
    if func in (torch.tensor, torch.as_tensor) and not isinstance(args[0], Tensor):
        device = torch.device(kwargs.get("device") or "cpu")
        if device.type == "cuda":
            on_host = func(args[0], dtype=kwargs.get("dtype"))
            on_device = constant(tuple(on_host.flatten().tolist()), device)
            return on_device.to(on_host.dtype, copy=True).view(on_host.shape)
    return func(*args, **kwargs)


def _is_one_place(index: object) -> bool:
    return all(isinstance(part, int) for part in (index if isinstance(index, tuple) else [index]))


def _tensors_in(values: Sequence[object]) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += _tensors_in(value)
    return tensors

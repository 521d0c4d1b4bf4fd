"""Convolution + bias + shortcut + ReLU on a CPU in one pass, where no gradient is needed."""

import math
import weakref
from typing import Any

import torch
from torch import Tensor

from fastdetr.cpu import winograd

_BYTES_WORTH_KEEPING = 16 << 20


class Workspace:
    """What a model with one owner and fixed weights may keep between calls. Threads may share it; a copy is empty."""

    def __init__(self) -> None:
        self.winograd_filters: dict[Any, Tensor] = {}
        self._free: list[Tensor] = []

    def __reduce__(self) -> Any:
        return Workspace, ()

    def zeros(self, *shape: int) -> Tensor:
        """malloc hands large blocks back at once, and faulting them in again takes a tenth of a ResNet's time.
        This keeps as many as were in use together, and lends one again when its tensor and all views are gone."""
        size = math.prod(shape)
        try:
            block = self._free.pop()
        except IndexError:
            block = None
        if block is None or len(block) < size:
            block = torch.empty(size, dtype=torch.float32, device="cpu")
        lent = block.numpy()[:size]  # it lives exactly as long as the storage made from it
        weakref.finalize(lent, self._free.append, block)
        return torch.from_numpy(lent).zero_().view(shape)


def convolve(
    conv: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shortcut: Tensor | None,
    relu: bool,
    workspace: Workspace | None,
) -> Tensor:
    """With `conv`'s geometry. Given a workspace, it may overwrite the shortcut."""
    if workspace and shortcut is None:
        if relu and bias is not None and winograd.pays(conv, x):
            if conv not in workspace.winograd_filters:
                workspace.winograd_filters[conv] = winograd.mixed_filters(weight)
            return winograd.convolve(x, workspace.winograd_filters[conv], bias)
        shape = _output_shape(conv, x)
        if 4 * math.prod(shape) >= _BYTES_WORTH_KEEPING:  # oneDNN cannot be told where to write, only where to add
            shortcut = workspace.zeros(*shape).permute(0, 3, 1, 2)
    arguments = weight, bias, conv.padding, conv.stride, conv.dilation, conv.groups
    if shortcut is None:
        return torch.ops.mkldnn._convolution_pointwise(x, *arguments, "relu" if relu else "none", [], "")
    epilogue: Any = "add", None, "relu" if relu else None, [], ""
    if workspace:
        return torch.ops.mkldnn._convolution_pointwise_.binary(shortcut, x, *arguments, *epilogue)
    return torch.ops.mkldnn._convolution_pointwise.binary(x, shortcut, *arguments, *epilogue)


def _output_shape(conv: Any, x: Tensor) -> tuple[int, ...]:
    """[B, H, W, C]."""
    geometry = zip(x.shape[2:], conv.padding, conv.dilation, conv.kernel_size, conv.stride, strict=True)
    sides = [(side + 2 * pad - gap * (taps - 1) - 1) // stride + 1 for side, pad, gap, taps, stride in geometry]
    return len(x), *sides, conv.out_channels

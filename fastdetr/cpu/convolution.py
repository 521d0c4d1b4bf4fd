"""Convolution + bias + shortcut + ReLU on a CPU in one pass, where no gradient is needed."""

import math
import weakref

import torch
from torch import Tensor, nn

from fastdetr.cpu import winograd
from fastdetr.cpu.onednn import Geometry, fused_convolution

_BYTES_WORTH_KEEPING = 16 << 20


class Workspace:
    """What a model with one owner and fixed weights may keep between calls. Threads may share it; a copy is empty."""

    def __init__(self) -> None:
        self.winograd_filters: dict[nn.Conv2d, Tensor] = {}
        self._free: list[Tensor] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Workspace, ()

    def zeros(self, *shape: int) -> Tensor:
        """Returns fp32 zeros of this shape, in a block of memory that has been used before if one is free.

        malloc hands large blocks back at once, and faulting them in again takes a tenth of a ResNet's time.
        This keeps as many as were in use together, and lends one again when its tensor and all views are gone.
        """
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
    conv: nn.Conv2d,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    shortcut: Tensor | None,
    relu: bool,
    workspace: Workspace | None,
) -> Tensor:
    """Returns conv(x) + bias + shortcut, perhaps after a ReLU, with `conv`'s geometry but the given weight.

    Given a workspace, it may overwrite the shortcut.
    """
    if workspace and shortcut is None:
        if relu and bias is not None and winograd.pays(conv, x):
            if conv not in workspace.winograd_filters:
                workspace.winograd_filters[conv] = winograd.mixed_filters(weight)
            return winograd.convolve(x, workspace.winograd_filters[conv], bias)
        images, channels, height, width = shape = output_shape(conv, x)
        if x.element_size() * math.prod(shape) >= _BYTES_WORTH_KEEPING:
            # oneDNN cannot be told where to write, only where to add.
            shortcut = workspace.zeros(images, height, width, channels).permute(0, 3, 1, 2)
    return fused_convolution(
        x, weight, bias, _geometry(conv), shortcut=shortcut, relu=relu, overwrite_shortcut=workspace is not None
    )


def _geometry(conv: nn.Conv2d) -> Geometry:
    assert not isinstance(conv.padding, str)
    return Geometry(conv.padding, conv.stride, conv.dilation, conv.groups)


def output_shape(conv: nn.Conv2d, x: Tensor) -> tuple[int, ...]:
    """The shape [B, N, h, w] of `conv(x)`."""
    padding = _geometry(conv).padding
    sides = []
    for axis in (0, 1):
        reach = conv.dilation[axis] * (conv.kernel_size[axis] - 1) + 1
        sides.append((x.shape[2 + axis] + 2 * padding[axis] - reach) // conv.stride[axis] + 1)
    return len(x), conv.out_channels, *sides

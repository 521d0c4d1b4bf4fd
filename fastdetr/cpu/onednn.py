"""When to use oneDNN, and the only calls to PyTorch's private oneDNN ops, behind one check."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdetr.runtime.backends import current_backend, on_host
from fastdetr.runtime.log import warn_once


class Geometry(NamedTuple):
    """A convolution's settings, in the order in which oneDNN's ops take them."""

    padding: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


def prefers_onednn(tensor: Tensor) -> bool:
    """Whether to route work on this tensor to oneDNN. Compilers and exporters get plain ops, and choose themselves."""
    return (
        on_host(tensor)
        and tensor.dtype == torch.float32
        and tensor.numel() > 0
        and current_backend() == "auto"
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and not torch.jit.is_tracing()
    )


def fused_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    *,
    shortcut: Tensor | None = None,
    relu: bool = False,
    overwrite_shortcut: bool = False,
) -> Tensor:
    """Returns conv(x) + bias + shortcut, perhaps after a ReLU, from one pass and without a gradient.

    Call it only if `has_fused_convolution()`.
    """
    arguments = weight, bias, *geometry
    if shortcut is None:
        return torch.ops.mkldnn._convolution_pointwise(x, *arguments, "relu" if relu else "none", [], "")
    # The binary op and its factor, then the activation with its scalars and algorithm.
    epilogue: tuple[object, ...] = "add", None, "relu" if relu else None, [], ""
    if overwrite_shortcut:
        return torch.ops.mkldnn._convolution_pointwise_.binary(shortcut, x, *arguments, *epilogue)
    return torch.ops.mkldnn._convolution_pointwise.binary(x, shortcut, *arguments, *epilogue)


@functools.cache
@torch.no_grad()
def has_fused_convolution() -> bool:
    """Whether this release of PyTorch has the private ops, and they compute what `fused_convolution` expects."""

    def small_integers(*shape: int) -> Tensor:
        values = torch.arange(torch.Size(shape).numel(), dtype=torch.float32, device="cpu") % 7 - 3
        return values.view(shape)

    x = small_integers(1, 4, 5, 6).contiguous(memory_format=torch.channels_last)
    weight = small_integers(8, 4, 3, 3)
    bias = small_integers(8)
    geometry = Geometry(padding=(1, 1), stride=(2, 2), dilation=(1, 1), groups=1)
    plain = F.conv2d(x, weight, bias, **geometry._asdict())
    try:
        torch.testing.assert_close(fused_convolution(x, weight, bias, geometry, relu=True), plain.relu())
        for overwrite in (False, True):
            shortcut = torch.ones_like(plain)
            fused = fused_convolution(x, weight, bias, geometry, shortcut=shortcut, overwrite_shortcut=overwrite)
            torch.testing.assert_close(fused, plain + 1)
    except Exception as error:  # a private op may change in any way
        warn_once(f"convolutions run unfused, because this PyTorch's oneDNN ops have changed ({error!r})")
        return False
    return True

"""Convolution + frozen BatchNorm + shortcut + ReLU as one convolution and at most one pass over its output.

The norm is folded into the live weights on every call, differentiably, so no copy can go stale.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdetr import ops
from fastdetr.cpu import convolution as cpu_convolution
from fastdetr.cpu.onednn import has_fused_convolution, prefers_onednn
from fastdetr.nn.stock import is_stock
from fastdetr.runtime.backends import current_backend


class Affine(NamedTuple):
    """What a BatchNorm with fixed statistics does to each channel: `x * scale + shift`."""

    scale: Tensor  # [C, 1, 1, 1], ready to multiply a convolution's weight
    shift: Tensor  # [C]


class Folded(NamedTuple):
    """The weight and bias of a convolution that has absorbed its norm."""

    weight: Tensor
    bias: Tensor | None
    # Given by a model's only owner, so nobody else holds its activations.
    workspace: cpu_convolution.Workspace | None = None


def is_plain_convolution(module: Any) -> bool:
    """Whether the module is an unmodified nn.Conv2d that pads with a given number of zeros."""
    return is_stock(module, nn.Conv2d) and module.padding_mode == "zeros" and not isinstance(module.padding, str)


def affines_of(norms: Sequence[Any], shift_dtype: torch.dtype | None = None) -> list[Affine]:
    """Returns what each of these BatchNorms does with its running statistics. They share the same few launches.

    The arithmetic is in fp32 or wider, and the shifts are then cast to `shift_dtype` if that is given.
    """

    def joined(vectors: list[Tensor]) -> Tensor:
        vector = vectors[0] if len(vectors) == 1 else torch.cat(vectors)
        return vector.to(torch.promote_types(vector.dtype, torch.float32))

    if all([norm.eps == norms[0].eps for norm in norms]):
        variance = joined([norm.running_var for norm in norms]) + norms[0].eps
    else:
        variance = joined([norm.running_var + norm.eps for norm in norms])
    mean = joined([norm.running_mean for norm in norms])
    scale = joined([norm.weight for norm in norms]) * variance.rsqrt()
    shift = joined([norm.bias for norm in norms]) - mean * scale
    if shift_dtype is not None:
        shift = shift.to(shift_dtype)
    sizes = [norm.weight.shape[0] for norm in norms]
    return [Affine(*pair) for pair in zip(scale[:, None, None, None].split(sizes), shift.split(sizes), strict=True)]


def fold(weight: Tensor, bias: Tensor | None, affine: Affine) -> Folded:
    """Returns the weight and bias of one convolution that does the work of the given one and then of the norm."""
    shift = affine.shift if bias is None else bias * affine.scale.flatten() + affine.shift
    if _needs_grad(weight, affine.scale) or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return Folded((weight * affine.scale).to(weight.dtype), shift)
    # One pass scales the weight, casts it and lays it out as the convolution will read it.
    scaled = torch.empty_like(weight, dtype=convolution_dtype(weight), memory_format=torch.channels_last)
    return Folded(torch.mul(weight, affine.scale, out=scaled), shift)


def fold_all(convs: Sequence[nn.Conv2d], affines: Sequence[Affine]) -> list[Folded]:
    """Folds each convolution as `fold` does. In training on a GPU, all weights share one kernel in each direction."""
    weights = [conv.weight for conv in convs]
    scales = [affine.scale for affine in affines]
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    trains_on_gpu = weights[0].is_cuda and _needs_grad(*weights) and not _needs_grad(*scales)
    are_alike = all([conv.bias is None and conv.weight.dtype == weights[0].dtype for conv in convs])
    if is_traced or not trains_on_gpu or not are_alike or current_backend() == "reference":
        return [fold(conv.weight, conv.bias, affine) for conv, affine in zip(convs, affines, strict=True)]
    folded = ops.fold_weights(weights, scales, convolution_dtype(weights[0]))
    return [Folded(weight, affine.shift) for weight, affine in zip(folded, affines, strict=True)]


def convolution_dtype(weight: Tensor) -> torch.dtype:
    """The dtype in which a convolution with this weight would run now."""
    device = weight.device.type
    is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    if is_cast and weight.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return weight.dtype


def convolve(
    conv: nn.Conv2d,
    x: Tensor,
    folded: Folded,
    *,
    shortcut: Tensor | None = None,
    relu: bool = False,
    keep: Tensor | None = None,
) -> Tensor:
    """Computes conv(x) + bias + shortcut, perhaps followed by a ReLU.

    Args:
        conv: Gives the stride, padding, dilation and groups.
        x: [B, C, H, W], best in channels-last memory.
        folded: The weight and bias, in place of `conv`'s own.
        shortcut: [B, N, h, w].
        relu: Whether to end with a ReLU.
        keep: Boolean [B, h, w]. The result is zero where it is False.

    Returns:
        [B, N, h, w].
    """
    weight, bias, workspace = folded
    assert not isinstance(conv.padding, str)
    geometry = conv.stride, conv.padding, conv.dilation, conv.groups
    # On a CPU the convolution adds the bias itself. On a GPU that would be a pass of its own.
    if relu and (not x.is_cpu or current_backend() == "fused"):
        return _bias_relu(F.conv2d(x, weight, None, *geometry), bias, shortcut, keep)
    if bias is not None and bias.dtype == torch.float32:
        bias = bias.to(weight.dtype)
    if not _needs_grad(x, weight, bias, shortcut) and prefers_onednn(x) and has_fused_convolution():
        out = cpu_convolution.convolve(conv, x, weight, bias, shortcut=shortcut, relu=relu, workspace=workspace)
        return zero_outside(out, keep)
    out = F.conv2d(x, weight, bias, *geometry)
    if shortcut is not None:
        out = out.add_(shortcut)
    if relu:
        out = out.relu_()
    return zero_outside(out, keep)


def zero_outside(maps: Tensor, keep: Tensor | None) -> Tensor:
    """Returns the maps [B, C, H, W] with zeros where `keep` [B, H, W] is False."""
    return maps if keep is None else maps * keep[:, None]


def _bias_relu(maps: Tensor, bias: Tensor | None, shortcut: Tensor | None, keep: Tensor | None) -> Tensor:
    residual = None if shortcut is None else shortcut.permute(0, 2, 3, 1)
    pixels = ops.bias_relu(maps.permute(0, 2, 3, 1), bias, residual=residual, kept_rows=keep)
    return pixels.permute(0, 3, 1, 2)


def _needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any([tensor is not None and tensor.requires_grad for tensor in tensors])

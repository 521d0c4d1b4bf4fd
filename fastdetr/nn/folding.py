"""Convolution + frozen BatchNorm + ReLU as one convolution and one pass over its output.

The norm is folded into the live weights on every call, differentiably, so no copy can go stale.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from fastdetr import ops
from fastdetr.cpu.convolution import Workspace, convolve
from fastdetr.cpu.onednn import has_fused_convolution, prefers_onednn
from fastdetr.nn.stock import has_hooks, is_stock
from fastdetr.runtime.backends import current_backend


class Unit(NamedTuple):
    conv: Any
    norm: Any

    def is_foldable(self) -> bool:
        plain_conv = is_stock(self.conv, nn.Conv2d) and self.conv.bias is None and self.conv.padding_mode == "zeros"
        frozen = type(self.norm) is FrozenBatchNorm2d or getattr(self.norm, "is_frozen_norm", False)
        return plain_conv and frozen and not has_hooks(self.norm)


class Folded(NamedTuple):
    weight: Tensor
    bias: Tensor
    workspace: Workspace | None = None  # given by a model's only owner, so nobody else holds its activations


Foldings = dict[nn.Module, Folded]


def fold(units: Sequence[Unit]) -> Foldings:
    """By convolution, for those that can be folded. All norms share the same few launches."""
    units = [unit for unit in units if unit.is_foldable()]
    if not units:
        return {}
    norms = [unit.norm for unit in units]
    gain, bias, mean = [
        torch.cat([getattr(norm, name) for norm in norms]) for name in ("weight", "bias", "running_mean")
    ]
    if all([norm.eps == norms[0].eps for norm in norms]):
        variance = torch.cat([norm.running_var for norm in norms]) + norms[0].eps
    else:
        variance = torch.cat([norm.running_var + norm.eps for norm in norms])
    scale = gain * variance.rsqrt()
    sizes = [unit.conv.weight.shape[0] for unit in units]
    scales, biases = scale[:, None, None, None].split(sizes), (bias - mean * scale).split(sizes)
    return {unit.conv: Folded(unit.conv.weight * s, b) for unit, s, b in zip(units, scales, biases, strict=True)}


def conv_norm(unit: Unit, foldings: Foldings, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The result, and a bias that is still to be added: the next ReLU's pass does that for free."""
    if unit.conv not in foldings:
        return unit.norm(unit.conv(x)), None
    folded = foldings[unit.conv]
    return _convolve(unit.conv, x, folded, None, None, relu=False), folded.bias


def conv_norm_relu(
    unit: Unit,
    foldings: Foldings,
    x: Tensor,
    keep: Tensor | None = None,
    shortcut: tuple[Tensor, Tensor | None] | None = None,
) -> Tensor:
    """relu(norm(conv(x)) + shortcut), zero where `keep` [B, H, W] is False."""
    residual, pending_bias = shortcut or (None, None)
    # On a CPU the convolution adds the bias itself. On a GPU that would be a pass of its own.
    if unit.conv in foldings and x.is_cpu and current_backend() != "fused":
        folded = foldings[unit.conv]
        out = _convolve(unit.conv, x, folded, _sum(folded.bias, pending_bias), residual, relu=True)
        return out if keep is None else out * keep[:, None]
    out, bias = conv_norm(unit, foldings, x)
    residual = None if residual is None else residual.permute(0, 2, 3, 1)
    out = ops.bias_relu(out.permute(0, 2, 3, 1), _sum(bias, pending_bias), residual=residual, kept_rows=keep)
    return out.permute(0, 3, 1, 2)


def _sum(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return first if second is None else second if first is None else first + second


def _convolve(
    conv: nn.Conv2d, x: Tensor, folded: Folded, bias: Tensor | None, residual: Tensor | None, relu: bool
) -> Tensor:
    """conv(x) + bias + residual, and perhaps a ReLU."""
    weight, _, workspace = folded
    inputs = (x, weight, bias, residual)
    needs_grad = torch.is_grad_enabled() and any([tensor is not None and tensor.requires_grad for tensor in inputs])
    if needs_grad or not prefers_onednn(x) or isinstance(conv.padding, str) or not has_fused_convolution():
        out = F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)
        out = out if residual is None else out.add_(residual)
        return out.relu_() if relu else out
    return convolve(conv, x, weight, bias, shortcut=residual, relu=relu, workspace=workspace)


def residual_block(
    path: Sequence[Unit], shortcut: Unit | None, foldings: Foldings, x: Tensor, keep: Tensor | None, side: Tensor
) -> Tensor:
    """`side` is the shortcut's input. With `keep`, whatever feeds a spatial convolution is zeroed
    outside the images, as its own zero padding would be for each image alone."""
    identity = (side, None) if shortcut is None else conv_norm(shortcut, foldings, side)
    for index, unit in enumerate(path):
        keep = subsample(keep, unit.conv.stride[0])
        feeds = path[(index + 1) % len(path)].conv  # the next block starts like this one
        last = index == len(path) - 1
        x = conv_norm_relu(unit, foldings, x, keep if feeds.kernel_size != (1, 1) else None, identity if last else None)
    return x


def subsample(keep: Tensor | None, stride: int) -> Tensor | None:
    """The region ceil(size / stride)."""
    return keep if keep is None or stride == 1 else keep[:, ::stride, ::stride].contiguous()

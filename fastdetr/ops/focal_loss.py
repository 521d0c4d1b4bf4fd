from typing import Any

import torch
from torch import Tensor

from fastdetr.ops._library import as_layers, define, differentiate, unsupported_dtype
from fastdetr.reference import focal_loss as reference
from fastdetr.runtime.backends import on_host, use_kernel


def focal_loss(logits: Tensor, labels: Tensor, *, alpha: float = 0.25, gamma: float = 2.0) -> Tensor:
    """The sigmoid focal loss of `logits` [..., A, C], summed over A and C, in fp32.

    `labels` [..., A] holds a class, -1 for background or -2 for "ignore". A label of C or more
    raises on the CPU, and gives NaN on a GPU.
    """
    if logits.dim() < 2 or labels.shape != logits.shape[:-1] or labels.is_floating_point():
        given = f"{tuple(logits.shape)} and {labels.dtype} {tuple(labels.shape)}"
        raise ValueError(f"logits and labels must be [..., A, C] and integers [..., A], got {given}")
    if on_host(labels) and labels.numel() and labels.max() >= logits.shape[-1]:
        raise ValueError(f"label {int(labels.max())} is outside 0..{logits.shape[-1] - 1}")
    too_large = "it takes under 2^31 logits an image" if logits.shape[-2] * logits.shape[-1] >= 2**31 - 1024 else None
    run = (
        _forward
        if use_kernel("focal_loss", logits.device, too_large or unsupported_dtype(logits))
        else reference.focal_loss
    )
    return run(as_layers(logits, 2), as_layers(labels, 1).long(), float(alpha), float(gamma)).view(logits.shape[:-2])


def _run_forward(logits: Tensor, labels: Tensor, alpha: float, gamma: float) -> Tensor:
    from fastdetr.kernels import focal_loss as kernel

    return kernel.focal_loss(logits, labels, None, alpha, gamma)


def _run_backward(logits: Tensor, labels: Tensor, grad_sums: Tensor, alpha: float, gamma: float) -> Tensor:
    from fastdetr.kernels import focal_loss as kernel

    return kernel.focal_loss(logits, labels, grad_sums, alpha, gamma)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[2:]


def _gradients(ctx: Any, grad_sums: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(*ctx.saved_tensors, grad_sums, *ctx.settings), None, None, None


_forward = define("focal_loss", _run_forward, lambda logits, *_: logits.new_empty(logits.shape[0], dtype=torch.float32))
_backward = define("focal_loss_backward", _run_backward, lambda logits, *_: logits.new_empty(logits.shape))
differentiate(_forward, _gradients, _remember)

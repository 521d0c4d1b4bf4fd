from typing import Any

import torch
from torch import Tensor

from fastdetr.ops._library import check_dropout, define, differentiate, unsupported_dtype
from fastdetr.reference import add_layer_norm as reference
from fastdetr.reference.dropout import draw_matrix_keys, kernel_arguments
from fastdetr.runtime.backends import use_kernel

MAX_WIDTH = 2048


def add_layer_norm(
    branch: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, *, dropout_p: float = 0.0, eps: float = 1e-5
) -> Tensor:
    """LayerNorm(residual + dropout(branch)) over the last dimension, in the dtype of `weight`."""
    if branch.shape != residual.shape or weight.shape != branch.shape[-1:] or bias.shape != weight.shape:
        shapes = [tuple(tensor.shape) for tensor in (branch, residual, weight, bias)]
        raise ValueError(f"branch, residual, weight and bias must be [..., N], [..., N], [N] and [N], got {shapes}")
    check_dropout(dropout_p)
    too_wide = f"it takes at most {MAX_WIDTH} features" if branch.shape[-1] > MAX_WIDTH else None
    fused = use_kernel("add_layer_norm", branch.device, too_wide or unsupported_dtype(branch, residual, weight))
    run = _forward if fused else reference.add_layer_norm
    return run(branch, residual, weight, bias, draw_matrix_keys(branch, dropout_p), float(dropout_p), eps)


def _output(branch: Tensor, residual: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return weight.new_empty(branch.shape)


def _run_forward(
    branch: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    dropout_keys: Tensor | None,
    dropout_p: float,
    eps: float,
) -> Tensor:
    from fastdetr.kernels.add_layer_norm import Call

    out = _output(branch, residual, weight)
    Call(branch, residual, weight, kernel_arguments(dropout_keys, dropout_p), eps).forward(bias, out)
    return out


def _run_backward(
    grad_out: Tensor,
    branch: Tensor,
    residual: Tensor,
    weight: Tensor,
    dropout_keys: Tensor | None,
    dropout_p: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    from fastdetr.kernels.add_layer_norm import Call

    return Call(branch, residual, weight, kernel_arguments(dropout_keys, dropout_p), eps).backward(grad_out)


def _fake_backward(grad_out: Tensor, branch: Tensor, residual: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
    affine = weight.new_empty(2, *weight.shape, dtype=torch.float32)
    return branch.new_empty(branch.shape), residual.new_empty(residual.shape), affine


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3], inputs[4])
    ctx.settings = inputs[5:]


def _gradients(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    grad_branch, grad_residual, grad_affine = _backward(grad_out, *ctx.saved_tensors, *ctx.settings)
    return grad_branch, grad_residual, *grad_affine.to(grad_out.dtype).unbind(), None, None, None


_forward = define("add_layer_norm", _run_forward, _output)
_backward = define("add_layer_norm_backward", _run_backward, _fake_backward)
differentiate(_forward, _gradients, _remember)

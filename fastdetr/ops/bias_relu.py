from typing import Any

import torch
from torch import Tensor

from fastdetr.ops._library import check_dropout, define, differentiate, unsupported_dtype
from fastdetr.reference import bias_relu as reference
from fastdetr.reference.dropout import draw_matrix_keys, keep_scale, kernel_arguments
from fastdetr.runtime.backends import use_kernel


def bias_relu(
    values: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    kept_rows: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """dropout(relu(values + bias + residual)) for [..., N], and zero where boolean `kept_rows` [...] is False.

    Only the result is kept for the backward pass: it is zero exactly where no gradient flows.
    """
    expected = {"bias": values.shape[-1:], "residual": values.shape, "kept_rows": values.shape[:-1]}
    for (name, shape), given in zip(expected.items(), (bias, residual, kept_rows), strict=True):
        if given is not None and given.shape != shape:
            raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(given.shape)}")
    check_dropout(dropout_p)
    run = _op if use_kernel("bias_relu", values.device, unsupported_dtype(values)) else reference.bias_relu
    return run(values, bias, residual, kept_rows, draw_matrix_keys(values, dropout_p), float(dropout_p))


def _run(
    values: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    kept_rows: Tensor | None,
    dropout_keys: Tensor | None,
    dropout_p: float,
) -> Tensor:
    from fastdetr.kernels import bias_relu as kernel

    return kernel.bias_relu(values, bias, residual, kept_rows, kernel_arguments(dropout_keys, dropout_p))


def _fake(values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output)
    ctx.dropout_p = inputs[5]


def _gradients(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    grad = torch.ops.aten.threshold_backward(grad_out, ctx.saved_tensors[0], 0)
    if ctx.dropout_p:
        grad = grad * keep_scale(ctx.dropout_p)
    grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32) if ctx.needs_input_grad[1] else None
    return grad, grad_bias, grad if ctx.needs_input_grad[2] else None, None, None, None


_op = define("bias_relu", _run, _fake)
differentiate(_op, _gradients, _remember)

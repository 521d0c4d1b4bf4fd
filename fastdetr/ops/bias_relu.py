"""A bias, a residual sum, a ReLU and dropout as one op."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from fastdetr.ops.machinery.library import differentiable, launched_by
from fastdetr.ops.machinery.samples import Draw, Sample
from fastdetr.ops.machinery.validation import (
    KERNEL_DTYPES,
    check_dropout,
    check_same_device,
    check_shape,
    unsupported_dtype,
)
from fastdetr.ops.registry import Op
from fastdetr.reference import bias_relu as reference
from fastdetr.reference.bias_relu import Inputs
from fastdetr.reference.dropout import count_matrix_keys, draw_matrix_keys


def bias_relu(
    values: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    kept_rows: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """Computes dropout(relu(values + bias + residual)).

    The kernel keeps only the result for the backward pass, since that is zero exactly where no gradient flows.

    Args:
        values: [..., N].
        bias: [N].
        residual: [..., N].
        kept_rows: Boolean [...]. The result is zero where it is False.
        dropout_p: The share of the result to drop.

    Returns:
        [..., N] in the dtype of `values`.
    """
    check_shape("bias", bias, values.shape[-1:])
    check_shape("residual", residual, values.shape)
    check_shape("kept_rows", kept_rows, values.shape[:-1])
    if kept_rows is not None and kept_rows.dtype != torch.bool:
        raise ValueError(f"kept_rows must be boolean, got {kept_rows.dtype}")
    check_same_device(values=values, bias=bias, residual=residual, kept_rows=kept_rows)
    check_dropout(dropout_p)
    return OP(Inputs(values, bias, residual, kept_rows, draw_matrix_keys(values, dropout_p), float(dropout_p)))


def _declines(inputs: Inputs) -> str | None:
    return unsupported_dtype(inputs.values, inputs.bias, inputs.residual)


@launched_by("bias_relu", "fastdetr.kernels.bias_relu.forward")
def _forward(inputs: Inputs) -> Tensor:
    return inputs.values.new_empty(inputs.values.shape)


@launched_by("bias_relu_backward", "fastdetr.kernels.bias_relu.backward")
def _backward(out: Tensor, grad_out: Tensor, dropout_p: float, bias_needs_grad: bool) -> tuple[Tensor, Tensor]:
    grad_bias = out.new_empty(out.shape[-1] if bias_needs_grad else 0, dtype=torch.float32)
    return out.new_empty(out.shape), grad_bias


def _after_convolution(draw: Draw, *, dtype: torch.dtype, rows: int, columns: int) -> Inputs:
    values = draw.normal(draw.length(rows), columns, dtype=dtype)
    residual = draw.normal(*values.shape, dtype=dtype)
    return Inputs(values, draw.normal(columns), residual, draw.mask(len(values), share=0.8), None, 0.0)


def _in_feed_forward(draw: Draw, *, dtype: torch.dtype, rows: int, columns: int) -> Inputs:
    values = draw.normal(draw.length(rows), columns, dtype=dtype)
    return Inputs(values, None, None, None, draw.dropout_keys(count_matrix_keys(values)), 0.1)


def _samples() -> Iterator[Sample]:
    for dtype in KERNEL_DTYPES:
        yield Sample(
            "bias, residual and kept rows", partial(_after_convolution, dtype=dtype, rows=70, columns=80), dtype
        )
        yield Sample("dropout", partial(_in_feed_forward, dtype=dtype, rows=40, columns=128), dtype)
    half = torch.bfloat16
    yield Sample("ResNet block", partial(_after_convolution, dtype=half, rows=26800, columns=512), half, large=True)
    yield Sample("feed-forward", partial(_in_feed_forward, dtype=half, rows=1700, columns=2048), half, large=True)


OP: Op[Inputs, Tensor] = Op(
    name="bias_relu",
    reference=reference.bias_relu,
    kernel=differentiable(_forward, _backward, outputs=["out"], gradients=[("values", "residual"), "bias"]),
    samples=_samples,
    gradients=("values", "bias", "residual"),
    declines=_declines,
)

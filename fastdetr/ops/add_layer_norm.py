"""Dropout, a residual sum and LayerNorm as one op."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from fastdetr.ops.machinery.library import differentiable, launched_by
from fastdetr.ops.machinery.samples import Draw, Sample
from fastdetr.ops.machinery.validation import KERNEL_DTYPES, check_dropout, check_same_device, unsupported_dtype
from fastdetr.ops.registry import Op
from fastdetr.reference import add_layer_norm as reference
from fastdetr.reference.add_layer_norm import Inputs
from fastdetr.reference.dropout import count_matrix_keys, draw_matrix_keys

MAX_FEATURES = 2048


def add_layer_norm(
    branch: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, *, dropout_p: float = 0.0, eps: float = 1e-5
) -> Tensor:
    """Computes LayerNorm(residual + dropout(branch)) over the last dimension.

    Args:
        branch: [..., N].
        residual: [..., N]. It may be fp32 while the branch is 16-bit.
        weight: The norm's gain, [N].
        bias: The norm's bias, [N].
        dropout_p: The share of the branch to drop.
        eps: Added to the variance.

    Returns:
        [..., N] in the dtype of `weight`.
    """
    if branch.shape != residual.shape or weight.shape != branch.shape[-1:] or bias.shape != weight.shape:
        shapes = [tuple(tensor.shape) for tensor in (branch, residual, weight, bias)]
        raise ValueError(f"branch, residual, weight and bias must be [..., N], [..., N], [N] and [N], got {shapes}")
    check_same_device(branch=branch, residual=residual, weight=weight, bias=bias)
    check_dropout(dropout_p)
    dropout_keys = draw_matrix_keys(branch, dropout_p)
    return OP(Inputs(branch, residual, weight, bias, dropout_keys, float(dropout_p), float(eps)))


def _declines(inputs: Inputs) -> str | None:
    if not 0 < inputs.branch.shape[-1] <= MAX_FEATURES:
        return f"it takes 1 to {MAX_FEATURES} features"
    return unsupported_dtype(inputs.branch, inputs.residual, inputs.weight, inputs.bias)


@launched_by("add_layer_norm", "fastdetr.kernels.add_layer_norm.forward")
def _forward(inputs: Inputs) -> Tensor:
    return inputs.weight.new_empty(inputs.branch.shape)


@launched_by("add_layer_norm_backward", "fastdetr.kernels.add_layer_norm.backward")
def _backward(inputs: Inputs, grad_out: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grad_branch = inputs.branch.new_empty(inputs.branch.shape)
    grad_residual = inputs.residual.new_empty(inputs.residual.shape)
    grad_weight = inputs.weight.new_empty(inputs.weight.shape, dtype=torch.float32)
    return grad_branch, grad_residual, grad_weight, torch.empty_like(grad_weight)


def _sample(draw: Draw, *, dtype: torch.dtype, rows: int, features: int, dropout_p: float) -> Inputs:
    branch = draw.normal(draw.length(rows), features, dtype=dtype)
    return Inputs(
        branch=branch,
        residual=draw.normal(*branch.shape),
        weight=draw.normal(features),
        bias=draw.normal(features),
        dropout_keys=draw.dropout_keys(count_matrix_keys(branch)) if dropout_p else None,
        dropout_p=dropout_p,
        eps=1e-5,
    )


def _samples() -> Iterator[Sample]:
    for dtype in KERNEL_DTYPES:
        yield Sample("dropout", partial(_sample, dtype=dtype, rows=23, features=256, dropout_p=0.1), dtype)
        yield Sample("40 features", partial(_sample, dtype=dtype, rows=70, features=40, dropout_p=0.0), dtype)
    for dtype, features in ((torch.bfloat16, 256), (torch.float16, MAX_FEATURES)):
        make = partial(_sample, dtype=dtype, rows=1700, features=features, dropout_p=0.1)
        yield Sample(f"encoder of width {features}", make, dtype, large=True)


_GRADIENTS = ("branch", "residual", "weight", "bias")
OP: Op[Inputs, Tensor] = Op(
    name="add_layer_norm",
    reference=reference.add_layer_norm,
    kernel=differentiable(_forward, _backward, outputs=["out"], gradients=_GRADIENTS),
    samples=_samples,
    gradients=_GRADIENTS,
    declines=_declines,
)

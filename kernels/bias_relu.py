"""What follows a convolution or a linear layer, in one pass over its output."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdetr.reference.bias_relu import Inputs

from .dropout import dropout_arguments, tile_keep_mask
from .launching import ceil_div, contiguous
from .sum_parts import sum_parts
from .tiling import multiprocessors

_ROWS, _COLUMNS = 32, 64


@triton.jit(do_not_specialize=["threshold", "rows"])
def bias_relu_forward(
    Values: tl.tensor, Bias: tl.tensor, Residual: tl.tensor, KeptRows: tl.tensor, Out: tl.tensor,
    dropout_keys: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """dropout(relu(values + bias + residual)) on a [rows, columns] matrix, zero outside the kept rows."""
    across = tl.cdiv(columns, COLUMNS)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    offsets = row[:, None].to(tl.int64) * columns + column[None, :]
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    values = tl.load(Values + offsets, inside, 0.0).to(tl.float32)
    if Bias is not None:
        values += tl.load(Bias + column, column < columns, 0.0).to(tl.float32)[None, :]
    if Residual is not None:
        values += tl.load(Residual + offsets, inside, 0.0).to(tl.float32)
    values = tl.where(values < 0, 0.0, values)  # unlike a maximum, this passes NaN on
    if KeptRows is not None:
        values = tl.where(tl.load(KeptRows + row, row < rows, 0)[:, None] != 0, values, 0.0)
    if dropout_keys is not None:
        values *= tl.where(tile_keep_mask(dropout_keys, row, column, rows, columns, threshold), keep_scale, 0.0)
    tl.store(Out + offsets, values, inside)


@triton.jit(do_not_specialize=["rows"])
def bias_relu_backward(
    Out: tl.tensor, GradOut: tl.tensor, GradValues: tl.tensor, BiasParts: tl.tensor,
    scale: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes every n-th tile of COLUMNS columns, and writes its share of the bias's gradient."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    grad_bias = tl.zeros([ROWS, COLUMNS], tl.float32)
    for block in range(tl.program_id(1), tl.cdiv(rows, ROWS), tl.num_programs(1)):
        row = block * ROWS + tl.arange(0, ROWS)
        offsets = row[:, None].to(tl.int64) * columns + column[None, :]
        inside = (row < rows)[:, None] & (column < columns)[None, :]
        grad = tl.load(GradOut + offsets, inside, 0.0).to(tl.float32) * scale
        grad = tl.where(tl.load(Out + offsets, inside, 0.0).to(tl.float32) <= 0, 0.0, grad)
        tl.store(GradValues + offsets, grad, inside)
        grad_bias += grad
    if BiasParts is not None:
        tl.store(BiasParts + tl.program_id(1) * columns + column, tl.sum(grad_bias, 0), column < columns)


def forward(inputs: Inputs, out: Tensor) -> None:
    """Fills the result."""
    rows, columns = out.shape[:-1].numel(), out.shape[-1]
    tensors = contiguous(inputs.values, inputs.bias, inputs.residual, inputs.kept_rows)
    dropout = dropout_arguments(inputs.dropout_keys, inputs.dropout_p)
    tiles = ceil_div(rows, _ROWS) * ceil_div(columns, _COLUMNS)
    bias_relu_forward[(tiles,)](*tensors, out, *dropout, rows, columns, ROWS=_ROWS, COLUMNS=_COLUMNS)


def backward(
    out: Tensor, grad_out: Tensor, dropout_p: float, bias_needs_grad: bool, grad_values: Tensor, grad_bias: Tensor
) -> None:
    """Fills the gradient of the values, which is also the residual's, and that of the bias."""
    rows, columns = out.shape[:-1].numel(), out.shape[-1]
    across = ceil_div(columns, _COLUMNS)
    down = min(ceil_div(rows, _ROWS), ceil_div(16 * multiprocessors(out.device), max(across, 1)))
    parts = out.new_empty(1, down, columns, dtype=torch.float32) if bias_needs_grad else None
    _, _, scale = dropout_arguments(None, dropout_p)
    bias_relu_backward[across, down](
        *contiguous(out, grad_out), grad_values, parts, scale, rows, columns, ROWS=_ROWS, COLUMNS=_COLUMNS
    )
    if parts is not None:
        sum_parts(parts, grad_bias)

"""What follows a convolution or a linear layer, in one pass over its output."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dropout import tile_keep_mask

_ROWS, _COLUMNS = 32, 64


@triton.jit(do_not_specialize=["threshold", "rows"])
def bias_relu_kernel(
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


def bias_relu(
    values: Tensor, bias: Tensor | None, residual: Tensor | None, kept_rows: Tensor | None, dropout: tuple[Any, ...]
) -> Tensor:
    out = values.new_empty(values.shape)
    columns = values.shape[-1]
    rows = values.numel() // columns
    inputs = [None if tensor is None else tensor.contiguous() for tensor in (values, bias, residual, kept_rows)]
    with torch.cuda.device_of(out):
        bias_relu_kernel[(-(-rows // _ROWS) * -(-columns // _COLUMNS),)](
            *inputs, out, *dropout, rows, columns, ROWS=_ROWS, COLUMNS=_COLUMNS
        )
    return out

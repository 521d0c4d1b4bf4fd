"""The dropout mask; fastdetr/reference/dropout.py defines it and says why."""

import triton
import triton.language as tl
from torch import Tensor

from fastdetr.reference.dropout import keep_scale, keep_threshold


def dropout_arguments(keys: Tensor | None, dropout_p: float) -> tuple[Tensor | None, int, float]:
    """The `dropout_keys`, `threshold` and `keep_scale` that each kernel with dropout takes."""
    return keys, keep_threshold(dropout_p), keep_scale(dropout_p)


@triton.jit
def keep_mask(row_keys: tl.tensor, column_keys: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    # Unsigned, because the product is meant to wrap.
    rows = 2 * row_keys.to(tl.uint32)[:, None] + 1
    # rows * (2 * column_keys + 1), in one multiply-add. Attention's loops load new columns at every turn.
    products = 2 * rows * column_keys.to(tl.uint32)[None, :] + rows
    return products.to(tl.int32) >= threshold


@triton.jit
def tile_keep_mask(
    keys: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    """For a matrix whose keys are stored columns first."""
    return keep_mask(
        tl.load(keys + columns + row, row < rows, 0), tl.load(keys + column, column < columns, 0), threshold
    )


@triton.jit
def drop(values: tl.tensor, keep: tl.tensor, any_finite: tl.tensor) -> tl.tensor:
    """For values about to be cast to 16 bits. With a constant zero the compiler selects after the
    cast, and spends two more instructions per pair on unpacking and packing."""
    return tl.where(keep, values, any_finite * 0.0)

"""The dropout mask; fastdetr/reference/dropout.py defines it and says why."""

import triton
import triton.language as tl


@triton.jit
def keep_mask(row_keys: tl.tensor, column_keys: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    # Unsigned, because the product is meant to wrap.
    rows, columns = (row_keys | 1).to(tl.uint32), (column_keys | 1).to(tl.uint32)
    return (rows[:, None] * columns[None, :]).to(tl.int32) >= threshold


@triton.jit
def tile_keep_mask(
    keys: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    """For a matrix whose keys are stored columns first."""
    return keep_mask(
        tl.load(keys + columns + row, row < rows, 0), tl.load(keys + column, column < columns, 0), threshold
    )

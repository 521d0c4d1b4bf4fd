"""Adds up the shares of a gradient that a kernel's programs wrote, in a fixed order and so to the same bits."""

import triton
import triton.language as tl
from torch import Tensor

from .launching import ceil_div

_BLOCK_PARTS, _BLOCK_N = 64, 32


@triton.jit(do_not_specialize=["parts"])
def sum_parts_kernel(
    Parts: tl.tensor, First: tl.tensor, Second: tl.tensor, parts: tl.tensor, columns: tl.tensor,
    BLOCK_PARTS: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes BLOCK_N columns of one of the sums."""
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    Parts += tl.program_id(1).to(tl.int64) * parts * columns
    total = tl.zeros([BLOCK_PARTS, BLOCK_N], tl.float32)
    for first in range(0, parts, BLOCK_PARTS):
        part = first + tl.arange(0, BLOCK_PARTS)[:, None]
        total += tl.load(Parts + part.to(tl.int64) * columns + column, (part < parts) & (column < columns), 0.0)
    Out = First
    if Second is not None:
        Out = First if tl.program_id(1) == 0 else Second
    tl.store(Out + column, tl.sum(total, 0), column < columns)


def sum_parts(parts: Tensor, first: Tensor, second: Tensor | None = None) -> None:
    """Sums fp32 `parts` [1 or 2, P, N] over P, into `first` and `second` [N], in one launch."""
    sums, count, columns = parts.shape
    sum_parts_kernel[ceil_div(columns, _BLOCK_N), sums](
        parts, first, second, count, columns, BLOCK_PARTS=_BLOCK_PARTS, BLOCK_N=_BLOCK_N
    )

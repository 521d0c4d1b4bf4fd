"""Device helpers that the attention kernels share. A "head" is one (image, head) pair.

They use no global constants, because Triton checks each of those at every launch.
"""

import triton
import triton.language as tl

# Run-time values, so that a new length compiles nothing.
SIZES = ["heads", "queries", "keys", "splits", "threshold"]


@triton.jit
def in_base_2(exponent: tl.tensor) -> tl.tensor:
    return exponent * 1.4426950408889634


@triton.jit
def padded(length: tl.tensor) -> tl.tensor:
    return (length + 127) // 128 * 128


@triton.jit
def locate(blocks: tl.tensor, heads: tl.tensor) -> tl.tuple:
    """This program's block within its head, its head's flat index, its image and its head."""
    flat_head = (tl.program_id(0) // blocks).to(tl.int64)
    return tl.program_id(0) % blocks, flat_head, flat_head // heads, flat_head % heads


@triton.jit
def head_of(tensor: tl.tensor, strides: tl.tuple, image: tl.tensor, head: tl.tensor) -> tl.tuple:
    """One head's [L, D] matrix: its tensor, its offset in that, and its row stride."""
    return tensor, image * strides[0] + head * strides[1], strides[2]


@triton.jit
def _tile(
    matrix: tl.tuple,
    first: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tuple:
    rows, columns = tl.arange(0, ROWS), tl.arange(0, BLOCK_D)
    tensor, offset, stride = matrix
    if HEAD_DIM % 16 == 8:
        # The launcher has made these multiples of 8. Told so, Triton loads 16 bytes at a time and not 2.
        offset = offset // 8 * 8
        stride = stride // 8 * 8
    pointers = tensor + offset + (rows[:, None] * stride + columns[None, :]) + tl.cast(first, tl.int64) * stride
    inside = (rows < length - first)[:, None]
    if HEAD_DIM != BLOCK_D:
        inside = inside & (columns < HEAD_DIM)[None, :]
    return pointers, inside


@triton.jit
def load_rows(
    matrix: tl.tuple,
    first: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    pointers, inside = _tile(matrix, first, length, ROWS, HEAD_DIM, BLOCK_D)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_rows(
    matrix: tl.tuple, first: tl.tensor, length: tl.tensor, values: tl.tensor, HEAD_DIM: tl.constexpr
) -> None:
    pointers, inside = _tile(matrix, first, length, values.shape[0], HEAD_DIM, values.shape[1])
    tl.store(pointers, values, inside)


@triton.jit
def is_real(padding_mask: tl.tensor, image: tl.tensor, tokens: tl.tensor, length: tl.tensor) -> tl.tensor:
    real = tokens < length
    if padding_mask is not None:
        real = tl.load(padding_mask + image * length + tokens, real, 1) == 0
    return real


@triton.jit
def extent(padding_mask: tl.tensor, image: tl.tensor, length: tl.tensor) -> tl.tuple:
    """The number of tokens before the first padding, and up to the last real one."""
    SCAN: tl.constexpr = 1024
    clean, end = length, length
    if padding_mask is not None:
        end = length * 0
        for first in range(0, length, SCAN):
            tokens = first + tl.arange(0, SCAN)
            real = is_real(padding_mask, image, tokens, length)
            clean = tl.minimum(clean, tl.min(tl.where(real, length, tokens)))
            end = tl.maximum(end, tl.max(tl.where(real, tokens + 1, 0)))
    return clean, end


@triton.jit
def key_range(
    key_mask: tl.tensor,
    image: tl.tensor,
    keys: tl.tensor,
    live_queries: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """This split's keys as (start, first_padded, stop). Only the tiles from `first_padded` on hold any padding."""
    clean, end = extent(key_mask, image, keys)
    end = tl.where(tl.max(live_queries.to(tl.int32)) > 0, end, 0)
    share = tl.cdiv(tl.cdiv(end, BLOCK), splits) * BLOCK
    start = split * share
    stop = tl.minimum(start + share, end)
    return start, clean // BLOCK * BLOCK, stop

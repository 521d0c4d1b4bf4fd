"""Device helpers that the attention kernels share. A "head" is one (image, head) pair."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# Run-time values, so that a new length compiles nothing.
SIZES = ["heads", "queries", "keys", "splits", "threshold", "mask_image", "mask_head", "mask_query"]
_SCAN = tl.constexpr(1024)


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
    """Where one head's [L, D] matrix starts, and its row stride."""
    return tensor + image * strides[0] + head * strides[1], strides[2]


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
    pointers = matrix[0] + tl.cast(first, tl.int64) * matrix[1] + (rows[:, None] * matrix[1] + columns[None, :])
    inside = (first + rows < length)[:, None]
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
    clean, end = length, length
    if padding_mask is not None:
        end = length * 0
        for first in range(0, length, _SCAN):
            tokens = first + tl.arange(0, _SCAN)
            real = is_real(padding_mask, image, tokens, length)
            clean = tl.minimum(clean, tl.min(tl.where(real, length, tokens)))
            end = tl.maximum(end, tl.max(tl.where(real, tokens + 1, 0)))
    return clean, end


@triton.jit
def key_range(
    key_mask: tl.tensor,
    pair_mask: tl.tensor,
    image: tl.tensor,
    keys: tl.tensor,
    live_queries: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """This split's keys as (start, middle, stop). Only those from `middle` on need masking."""
    clean, end = extent(key_mask, image, keys)
    end = tl.where(tl.max(live_queries.to(tl.int32)) > 0, end, 0)
    share = tl.cdiv(tl.cdiv(end, BLOCK), splits) * BLOCK
    start = split * share
    stop = tl.minimum(start + share, end)
    middle = start
    if pair_mask is None:
        middle = tl.maximum(start, tl.minimum(clean, stop) // BLOCK * BLOCK)
    return start, middle, stop


@triton.jit
def allowed_pairs(
    pair_mask: tl.tensor, stride: tl.tensor, query: tl.tensor, key: tl.tensor, queries: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """`query` and `key` are broadcastable index tiles."""
    return tl.load(pair_mask + query.to(tl.int64) * stride + key, (query < queries) & (key < keys), 1) == 0

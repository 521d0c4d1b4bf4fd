"""What the forward and backward kernels of deformable attention share.

A program takes BLOCK_Q neighbouring queries of one head. It loads all their points at once, as [BLOCK_Q, BLOCK_P]
tiles with vector loads, and then visits one point at a time, reading four [BLOCK_Q, BLOCK_D] tiles of the value.
"""

import triton
import triton.language as tl


@triton.jit
def locate(queries: tl.tensor, HEADS: tl.constexpr, BLOCK_Q: tl.constexpr) -> tl.tuple:
    """This program's image and head, its queries counted through the batch, and which of them exist.

    Spare lanes repeat the last query, so that their loads need no mask.
    """
    head = tl.program_id(0) % HEADS
    block = tl.program_id(0) // HEADS
    blocks = tl.cdiv(queries, BLOCK_Q)
    image = (block // blocks).to(tl.int64)
    query = block % blocks * BLOCK_Q + tl.arange(0, BLOCK_Q)
    return image, head, image * queries + tl.minimum(query, queries - 1), query < queries


@triton.jit
def load_rows(Array: tl.tensor, row: tl.tensor, LENGTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Rows of a contiguous [*, LENGTH] array, as fp32 [BLOCK_Q, BLOCK] padded with zeros."""
    column = tl.arange(0, BLOCK)[None, :]
    return tl.load(Array + row[:, None] * LENGTH + column, column < LENGTH, 0.0).to(tl.float32)


@triton.jit
def store_rows(Array: tl.tensor, row: tl.tensor, live: tl.tensor, tile: tl.tensor, LENGTH: tl.constexpr) -> None:
    """The reverse of load_rows, for the live queries."""
    column = tl.arange(0, tile.shape[1])[None, :]
    tl.store(Array + row[:, None] * LENGTH + column, tile, live[:, None] & (column < LENGTH))


@triton.jit
def point_table(
    heights: tl.tuple, widths: tl.tuple, FIRST_POINTS: tl.constexpr, BLOCK_P: tl.constexpr
) -> tl.tuple:  # fmt: skip
    """Each point's level, that level's height and width, and its number of points, as [1, BLOCK_P]."""
    point = tl.arange(0, BLOCK_P)[None, :]
    level = tl.zeros([1, BLOCK_P], tl.int32)
    height = tl.zeros([1, BLOCK_P], tl.float32)
    width = tl.zeros([1, BLOCK_P], tl.float32)
    count = tl.zeros([1, BLOCK_P], tl.float32)
    for index in tl.static_range(len(heights)):
        reached = point >= FIRST_POINTS[index]
        level = tl.where(reached, index, level)
        height = tl.where(reached, heights[index], height)
        width = tl.where(reached, widths[index], width)
        count = tl.where(reached, FIRST_POINTS[index + 1] - FIRST_POINTS[index], count)
    return level, height, width, count


@triton.jit
def load_weights(
    Weights: tl.tensor, row: tl.tensor, SOFTMAX: tl.constexpr, POINTS: tl.constexpr, BLOCK_P: tl.constexpr
) -> tl.tensor:
    """The points' weights [BLOCK_Q, BLOCK_P], which are zero for the padding."""
    weights = load_rows(Weights, row, POINTS, BLOCK_P)
    if SOFTMAX:
        logits = tl.where(tl.arange(0, BLOCK_P)[None, :] < POINTS, weights, -float("inf"))
        weights = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        weights /= tl.sum(weights, 1, keep_dims=True)
    return weights


@triton.jit
def load_pairs(Array: tl.tensor, row: tl.tensor, POINTS: tl.constexpr, BLOCK_P: tl.constexpr) -> tl.tuple:
    """The x and the y of the points' locations or offsets, each [BLOCK_Q, BLOCK_P]."""
    pairs = load_rows(Array, row, 2 * POINTS, 2 * BLOCK_P)
    return tl.split(tl.reshape(pairs, [row.shape[0], BLOCK_P, 2]))


@triton.jit
def box_scales(
    PointScales: tl.tensor, offset_scale: tl.tensor, count: tl.tensor, POINTS: tl.constexpr
) -> tl.tensor:  # fmt: skip
    """What multiplies each point's offset from a box, besides the box's size, as [1, BLOCK_P]."""
    if PointScales is None:
        scales = offset_scale / count
    else:
        point = tl.arange(0, count.shape[1])[None, :]
        scales = offset_scale * tl.load(PointScales + point, point < POINTS, 0.0)
    return scales


@triton.jit
def position_along(
    given: tl.tensor, side: tl.tensor, References: tl.tensor, reference_row: tl.tensor, scale: tl.tensor,
    AXIS: tl.constexpr, REFERENCE_SIZE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The position in pixels along x (AXIS 0) or y of each `given` location or offset, and its slope in that."""
    if REFERENCE_SIZE == 0:
        origin = 0.0
        slope = side
    else:
        Reference = References + reference_row * REFERENCE_SIZE + AXIS
        origin = tl.load(Reference) * side
        slope = 1.0 if REFERENCE_SIZE == 2 else tl.load(Reference + 2) * scale * side
    return origin + given * slope, slope


@triton.jit
def pick(tile: tl.tensor, point: tl.tensor) -> tl.tensor:
    """One column of a [BLOCK_Q, BLOCK_P] tile, as [BLOCK_Q, 1]."""
    return tl.sum(tl.where(tl.arange(0, tile.shape[1])[None, :] == point, tile, 0.0), 1, keep_dims=True)


@triton.jit
def first_pixel(position: tl.tensor, side: tl.tensor, DISCRETE: tl.constexpr) -> tl.tuple:
    """The first of the pixels that a position reads along one axis, and its share; the next pixel has the rest.

    A position that is not finite gets a pixel off the map, and a share of NaN.
    """
    nan_unless_finite = position * 0.0
    if DISCRETE:
        pixel = tl.floor(tl.clamp(position + 0.5, 0.0, side - 1.0))
        share = 1.0 + nan_unless_finite
    else:
        centre = tl.clamp(position - 0.5, -2.0, side)  # beyond these, both pixels are off the map anyway
        pixel = tl.floor(centre)
        share = 1.0 - (centre - pixel) + nan_unless_finite
    return tl.where(nan_unless_finite == 0, pixel, -2.0).to(tl.int32), share


@triton.jit
def corner(
    top: tl.tensor, left: tl.tensor, height: tl.tensor, width: tl.tensor, CORNER: tl.constexpr
) -> tl.tuple:  # fmt: skip
    """A corner's pixel within its level, and whether it is on the map. Corners are numbered row by row."""
    row = top + CORNER // 2
    column = left + CORNER % 2
    on_map = (row.to(tl.uint32) < height.to(tl.uint32)) & (column.to(tl.uint32) < width.to(tl.uint32))
    return row * width + column, on_map


@triton.jit
def corner_share(top_share: tl.tensor, left_share: tl.tensor, CORNER: tl.constexpr) -> tl.tensor:
    """A corner's bilinear weight."""
    if CORNER // 2 == 1:
        top_share = 1.0 - top_share
    if CORNER % 2 == 1:
        left_share = 1.0 - left_share
    return top_share * left_share

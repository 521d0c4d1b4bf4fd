"""The backward kernel of deformable attention; deformable_attention_tiles.py says how a program works.

Queries of different programs read the same pixels, so the value's gradient is summed with atomics. These are fp32,
or 64-bit integers for a repeatable result, since integer sums do not depend on their order.
"""

import triton
import triton.language as tl

from . import deformable_attention_tiles as tiles

# The integer that stands for a head's bound on its sums. It leaves room for the bound's own rounding.
FIXED_POINT_ONE = tl.constexpr(2.0**61)


@triton.jit
def _put(tile: tl.tensor, point: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Sets one column of a [BLOCK_Q, BLOCK_P] tile."""
    return tl.where(tl.arange(0, tile.shape[1])[None, :] == point, column, tile)


@triton.jit
def _store_level_sums(
    Sums: tl.tensor, live: tl.tensor, tile: tl.tensor, FIRST_POINTS: tl.constexpr, LEVELS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Sums a [BLOCK_Q, BLOCK_P] tile over each level's points, into Sums [BLOCK_Q] + level * STRIDE."""
    point = tl.arange(0, tile.shape[1])[None, :]
    for level in tl.static_range(LEVELS):
        on_level = (point >= FIRST_POINTS[level]) & (point < FIRST_POINTS[level + 1])
        tl.store(Sums + level * STRIDE, tl.sum(tl.where(on_level, tile, 0.0), 1), live)


@triton.jit(do_not_specialize=["queries", "pixels", "image_stride", "pixel_stride", "head_stride"])
def deformable_attention_backward(
    Value: tl.tensor, Locations: tl.tensor, Weights: tl.tensor, References: tl.tensor, PointScales: tl.tensor,
    GradOut: tl.tensor, Bounds: tl.tensor,
    GradValue: tl.tensor, GradLocations: tl.tensor, GradWeights: tl.tensor, GradReferences: tl.tensor,
    heights: tl.tuple, widths: tl.tuple, offset_scale: tl.tensor, queries: tl.tensor, pixels: tl.tensor,
    image_stride: tl.tensor, pixel_stride: tl.tensor, head_stride: tl.tensor, STRIDE_UNIT: tl.constexpr,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, POINTS: tl.constexpr, FIRST_POINTS: tl.constexpr,
    REFERENCE_LEVELS: tl.constexpr, REFERENCE_SIZE: tl.constexpr, DISCRETE: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """GradValue starts as zeros. With Bounds [B, M] it is fixed-point. GradReferences is each head's share."""
    image, head, query, live = tiles.locate(queries, HEADS, BLOCK_Q)
    row = query * HEADS + head
    weights = tiles.load_weights(Weights, row, REFERENCE_SIZE > 0, POINTS, BLOCK_P)
    given_x, given_y = tiles.load_pairs(Locations, row, POINTS, BLOCK_P)
    levels, point_heights, point_widths, counts = tiles.point_table(heights, widths, FIRST_POINTS, BLOCK_P)
    scales = tiles.box_scales(PointScales, offset_scale, counts, POINTS)
    reference_row = query[:, None] * REFERENCE_LEVELS + levels % REFERENCE_LEVELS
    xs, slope_x = tiles.position_along(given_x, point_widths, References, reference_row, scales, 0, REFERENCE_SIZE)
    ys, slope_y = tiles.position_along(given_y, point_heights, References, reference_row, scales, 1, REFERENCE_SIZE)
    grad_out = tiles.load_rows(GradOut, row, HEAD_DIM, BLOCK_D)
    if Bounds is not None:
        inverse_bound = 1.0 / tl.load(Bounds + image * HEADS + head)

    channel = tl.arange(0, BLOCK_D)[None, :]
    Level = Value + (image * image_stride + head.to(tl.int64) * head_stride) * STRIDE_UNIT + channel
    GradLevel = GradValue + (image * pixels * HEADS + head) * HEAD_DIM + channel
    grad_weights = tl.zeros([BLOCK_Q, BLOCK_P], tl.float32)
    grad_xs = tl.zeros([BLOCK_Q, BLOCK_P], tl.float32)
    grad_ys = tl.zeros([BLOCK_Q, BLOCK_P], tl.float32)
    for level in tl.static_range(len(heights)):
        height = tl.cast(heights[level], tl.int32)
        width = tl.cast(widths[level], tl.int32)
        for point in tl.range(FIRST_POINTS[level], FIRST_POINTS[level + 1], loop_unroll_factor=UNROLL):
            weight = tiles.pick(weights, point)
            left, left_share = tiles.first_pixel(tiles.pick(xs, point), widths[level], DISCRETE)
            top, top_share = tiles.first_pixel(tiles.pick(ys, point), heights[level], DISCRETE)

            # All loads come first: the compiler cannot move one past an atomic.
            dots: tl.tuple = ()
            for CORNER in tl.static_range(1 if DISCRETE else 4):
                pixel, on_map = tiles.corner(top, left, height, width, CORNER)
                Pixel = Level + pixel.to(tl.int64) * pixel_stride * STRIDE_UNIT
                values = tl.load(Pixel, on_map & (channel < HEAD_DIM), 0.0).to(tl.float32)
                dots += (tl.sum(grad_out * values, 1, keep_dims=True),)

            for CORNER in tl.static_range(1 if DISCRETE else 4):
                pixel, on_map = tiles.corner(top, left, height, width, CORNER)
                part = weight * tiles.corner_share(top_share, left_share, CORNER) * grad_out
                if Bounds is not None:
                    part = (part * inverse_bound * FIXED_POINT_ONE).to(tl.int64)
                adds = on_map & live[:, None] & (channel < HEAD_DIM)
                tl.atomic_add(GradLevel + pixel.to(tl.int64) * (HEADS * HEAD_DIM), part, adds, sem="relaxed")

            if DISCRETE:
                grad_weights = _put(grad_weights, point, top_share * left_share * dots[0])
            else:
                upper = left_share * dots[0] + (1.0 - left_share) * dots[1]
                lower = left_share * dots[2] + (1.0 - left_share) * dots[3]
                across = top_share * (dots[1] - dots[0]) + (1.0 - top_share) * (dots[3] - dots[2])
                grad_weights = _put(grad_weights, point, top_share * upper + (1.0 - top_share) * lower)
                grad_xs = _put(grad_xs, point, weight * across)
                grad_ys = _put(grad_ys, point, weight * (lower - upper))
        Level += (height * width).to(tl.int64) * pixel_stride * STRIDE_UNIT
        GradLevel += (height * width).to(tl.int64) * (HEADS * HEAD_DIM)

    if REFERENCE_SIZE > 0:
        grad_weights = weights * (grad_weights - tl.sum(weights * grad_weights, 1, keep_dims=True))
    tiles.store_rows(GradWeights, row, live, grad_weights, POINTS)
    grad_pairs = tl.reshape(tl.join(grad_xs * slope_x, grad_ys * slope_y), [BLOCK_Q, 2 * BLOCK_P])
    tiles.store_rows(GradLocations, row, live, grad_pairs, 2 * POINTS)
    if GradReferences is not None:
        LEVELS: tl.constexpr = len(heights)
        Sums = GradReferences + row * (LEVELS * REFERENCE_SIZE)
        grad_xs *= point_widths
        grad_ys *= point_heights
        _store_level_sums(Sums, live, grad_xs, FIRST_POINTS, LEVELS, REFERENCE_SIZE)
        _store_level_sums(Sums + 1, live, grad_ys, FIRST_POINTS, LEVELS, REFERENCE_SIZE)
        if REFERENCE_SIZE == 4:
            _store_level_sums(Sums + 2, live, grad_xs * given_x * scales, FIRST_POINTS, LEVELS, REFERENCE_SIZE)
            _store_level_sums(Sums + 3, live, grad_ys * given_y * scales, FIRST_POINTS, LEVELS, REFERENCE_SIZE)

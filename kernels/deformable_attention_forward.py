"""The forward kernel of deformable attention; deformable_attention_tiles.py says how a program works."""

import triton
import triton.language as tl

from . import deformable_attention_tiles as tiles


@triton.jit(do_not_specialize=["queries", "image_stride", "pixel_stride", "head_stride"])
def deformable_attention_forward(
    Value: tl.tensor, Locations: tl.tensor, Weights: tl.tensor, References: tl.tensor, PointScales: tl.tensor,
    Out: tl.tensor,
    heights: tl.tuple, widths: tl.tuple, offset_scale: tl.tensor, queries: tl.tensor,
    image_stride: tl.tensor, pixel_stride: tl.tensor, head_stride: tl.tensor, STRIDE_UNIT: tl.constexpr,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, POINTS: tl.constexpr, FIRST_POINTS: tl.constexpr,
    REFERENCE_LEVELS: tl.constexpr, REFERENCE_SIZE: tl.constexpr, DISCRETE: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    image, head, query, live = tiles.locate(queries, HEADS, BLOCK_Q)
    row = query * HEADS + head
    weights = tiles.load_weights(Weights, row, REFERENCE_SIZE > 0, POINTS, BLOCK_P)
    given_x, given_y = tiles.load_pairs(Locations, row, POINTS, BLOCK_P)
    levels, point_heights, point_widths, counts = tiles.point_table(heights, widths, FIRST_POINTS, BLOCK_P)
    scales = tiles.box_scales(PointScales, offset_scale, counts, POINTS)
    reference_row = query[:, None] * REFERENCE_LEVELS + levels % REFERENCE_LEVELS
    xs, _slope_x = tiles.position_along(given_x, point_widths, References, reference_row, scales, 0, REFERENCE_SIZE)
    ys, _slope_y = tiles.position_along(given_y, point_heights, References, reference_row, scales, 1, REFERENCE_SIZE)

    channel = tl.arange(0, BLOCK_D)[None, :]
    Level = Value + (image * image_stride + head.to(tl.int64) * head_stride) * STRIDE_UNIT + channel
    total = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for level in tl.static_range(len(heights)):
        height = tl.cast(heights[level], tl.int32)
        width = tl.cast(widths[level], tl.int32)
        for point in tl.range(FIRST_POINTS[level], FIRST_POINTS[level + 1], loop_unroll_factor=UNROLL):
            weight = tiles.pick(weights, point)
            left, left_share = tiles.first_pixel(tiles.pick(xs, point), widths[level], DISCRETE)
            top, top_share = tiles.first_pixel(tiles.pick(ys, point), heights[level], DISCRETE)
            for CORNER in tl.static_range(1 if DISCRETE else 4):
                pixel, on_map = tiles.corner(top, left, height, width, CORNER)
                Pixel = Level + pixel.to(tl.int64) * pixel_stride * STRIDE_UNIT
                values = tl.load(Pixel, on_map & (channel < HEAD_DIM), 0.0).to(tl.float32)
                total += weight * tiles.corner_share(top_share, left_share, CORNER) * values
        Level += (height * width).to(tl.int64) * pixel_stride * STRIDE_UNIT
    tiles.store_rows(Out, row, live, total, HEAD_DIM)

"""Box geometry on tuples of four broadcastable tiles: (cx, cy, w, h), or a segment's endpoints."""

import triton
import triton.language as tl

EMPTY_AREA = tl.constexpr(1e-18)  # as in fastdetr/reference/box_iou.py


@triton.jit
def load_coords(pointers: tl.tensor, inside: tl.tensor) -> tl.tuple:
    return (
        tl.load(pointers, inside, 0.0).to(tl.float32),
        tl.load(pointers + 1, inside, 0.0).to(tl.float32),
        tl.load(pointers + 2, inside, 0.0).to(tl.float32),
        tl.load(pointers + 3, inside, 0.0).to(tl.float32),
    )


@triton.jit
def l1_distance(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    return tl.abs(a[0] - b[0]) + tl.abs(a[1] - b[1]) + tl.abs(a[2] - b[2]) + tl.abs(a[3] - b[3])


@triton.jit
def sign(value: tl.tensor) -> tl.tensor:
    return tl.where(value > 0, 1.0, tl.where(value < 0, -1.0, 0.0))


@triton.jit
def _along(a: tl.tuple, b: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
    """On one axis: the signed overlap, the hull, both sizes, and how far a's two ends lie past b's."""
    a_half = 0.5 * tl.maximum(a[AXIS + 2], 0.0)  # only a prediction can have a negative size
    a_low, a_high = a[AXIS] - a_half, a[AXIS] + a_half
    b_low, b_high = b[AXIS] - 0.5 * b[AXIS + 2], b[AXIS] + 0.5 * b[AXIS + 2]
    overlap = tl.minimum(a_high, b_high) - tl.maximum(a_low, b_low)
    hull = tl.maximum(a_high, b_high) - tl.minimum(a_low, b_low)
    return overlap, hull, a_high - a_low, b_high - b_low, b_low - a_low, a_high - b_high


@triton.jit
def _areas(x: tl.tuple, y: tl.tuple, eps: tl.tensor) -> tl.tuple:
    """The intersection, the union and the hull."""
    shared = tl.maximum(x[0], 0.0) * tl.maximum(y[0], 0.0)
    return shared, x[2] * y[2] + x[3] * y[3] - shared + eps, x[1] * y[1] + eps


@triton.jit
def _inverse(area: tl.tensor) -> tl.tensor:
    return 1 / tl.where(area <= EMPTY_AREA, 1.0, area)


@triton.jit
def iou_and_giou(a: tl.tuple, b: tl.tuple, eps: tl.tensor) -> tl.tuple:
    shared, union, hull = _areas(_along(a, b, 0), _along(a, b, 1), eps)
    iou = shared * _inverse(union)
    return iou, iou - (hull - union) * _inverse(hull)


@triton.jit
def _axis_gradient(
    own: tl.tuple, other: tl.tuple, by_shared: tl.tensor, by_union: tl.tensor, by_hull: tl.tensor
) -> tl.tuple:
    """By a's centre and size on one axis. An end that ties with b's takes half of each, as in PyTorch."""
    by_overlap = tl.where(own[0] >= 0, by_shared * tl.maximum(other[0], 0.0), 0.0)
    by_span = by_hull * other[1]
    low_outside, high_outside = 0.5 + 0.5 * sign(own[4]), 0.5 + 0.5 * sign(own[5])
    by_low = -(low_outside * by_span + (1 - low_outside) * by_overlap)
    by_high = high_outside * by_span + (1 - high_outside) * by_overlap
    return by_high + by_low, 0.5 * (by_high - by_low) + by_union * other[2]


@triton.jit
def giou_gradient(a: tl.tuple, b: tl.tuple, eps: tl.tensor) -> tl.tuple:
    """Of GIoU by the four coordinates of `a`."""
    x, y = _along(a, b, 0), _along(a, b, 1)
    shared, union, hull = _areas(x, y, eps)
    per_union, per_hull = _inverse(union), _inverse(hull)
    by_union = per_hull - tl.where(union <= EMPTY_AREA, 0.0, shared * per_union * per_union)
    by_hull = tl.where(hull <= EMPTY_AREA, -1.0, -union * per_hull * per_hull)
    by_cx, by_w = _axis_gradient(x, y, per_union - by_union, by_union, by_hull)
    by_cy, by_h = _axis_gradient(y, x, per_union - by_union, by_union, by_hull)
    return by_cx, by_cy, tl.where(a[2] > 0, by_w, 0.0), tl.where(a[3] > 0, by_h, 0.0)

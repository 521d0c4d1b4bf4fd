"""One layer's mask costs in two launches. No sampled value is ever written to memory."""

import triton
import triton.language as tl
from torch import Tensor

from fastdetr.reference.mask_cost import Inputs

from .launching import ceil_div, contiguous
from .point_sampling import load_points, sample, softplus
from .tiling import tiling

_POINTS_PER_PART = 256
_BLOCK_PARTS, _BLOCK_N = 16, 64


@triton.jit(
    do_not_specialize=[
        "images", "queries", "capacity", "points", "points_stride", "height", "width", "target_height", "target_width",
    ],
    do_not_specialize_on_alignment=["Masks", "TargetMasks", "Points"],
)  # fmt: skip
def mask_cost_parts(
    Masks: tl.tensor, TargetMasks: tl.tensor, Starts: tl.tensor, Points: tl.tensor, Parts: tl.tensor,
    images: tl.tensor, queries: tl.tensor, capacity: tl.tensor, points: tl.tensor, points_stride: tl.tensor,
    height: tl.tensor, width: tl.tensor, target_height: tl.tensor, target_width: tl.tensor,
    NEAREST: tl.constexpr, PART: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes BLOCK_Q queries of one image over its real targets, on PART of the points.

    Parts is [parts, 3, B, T, Q]: the sums of the cross-entropy, of p y, and of p + y.
    """
    query_blocks = tl.cdiv(queries, BLOCK_Q)
    parts = tl.cdiv(points, PART)
    # Programs that run together read the same masks.
    part = tl.program_id(0) % parts
    query = tl.program_id(0) // parts % query_blocks * BLOCK_Q + tl.arange(0, BLOCK_Q)[None, :]
    image = (tl.program_id(0) // parts // query_blocks).to(tl.int64)
    start = tl.load(Starts + image)
    count = (tl.load(Starts + image + 1) - start).to(tl.int32)
    Masks += (image * queries + query) * height * width
    Points += image * points_stride
    plane = images.to(tl.int64) * capacity * queries

    for first_target in range(0, count, BLOCK_T):
        target = first_target + tl.arange(0, BLOCK_T)[:, None]
        Truth = TargetMasks + (start + target) * target_height * target_width
        logits_on_target = tl.zeros([BLOCK_T, BLOCK_Q], tl.float32)
        overlap = tl.zeros([BLOCK_T, BLOCK_Q], tl.float32)
        softplus_sum = tl.zeros([BLOCK_K, BLOCK_Q], tl.float32)
        p_sum = tl.zeros([BLOCK_K, BLOCK_Q], tl.float32)
        truth_sum = tl.zeros([BLOCK_T, BLOCK_K], tl.float32)
        for first in range(part * PART, tl.minimum((part + 1) * PART, points), BLOCK_K):
            point = first + tl.arange(0, BLOCK_K)
            inside = point < points
            x, y = load_points(Points, point, inside)
            logits = sample(Masks, x[:, None], y[:, None], inside[:, None] & (query < queries), height, width, False)
            wanted = inside[None, :] & (target < count)
            truth = sample(Truth, x[None, :], y[None, :], wanted, target_height, target_width, NEAREST)
            p = tl.where(inside[:, None], tl.sigmoid(logits), 0.0)
            logits_on_target = tl.dot(truth, logits, logits_on_target, input_precision="ieee")
            overlap = tl.dot(truth, p, overlap, input_precision="ieee")
            softplus_sum += tl.where(inside[:, None], softplus(logits), 0.0)
            p_sum += p
            truth_sum += truth

        Out = Parts + 3 * plane * part + (image * capacity + target) * queries + query
        real = (target < count) & (query < queries)
        tl.store(Out, tl.sum(softplus_sum, 0)[None, :] - logits_on_target, real)
        tl.store(Out + plane, overlap, real)
        tl.store(Out + 2 * plane, tl.sum(p_sum, 0)[None, :] + tl.sum(truth_sum, 1)[:, None], real)


@triton.jit(do_not_specialize=["parts", "images", "queries", "capacity", "points"])
def mask_cost_finish(
    Parts: tl.tensor, Starts: tl.tensor, Cost: tl.tensor,
    parts: tl.tensor, images: tl.tensor, queries: tl.tensor, capacity: tl.tensor, points: tl.tensor,
    cost_mask: tl.tensor, cost_dice: tl.tensor, BLOCK_PARTS: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One program adds up the parts of BLOCK_N costs, in a fixed order."""
    plane = images.to(tl.int64) * capacity * queries
    entry = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    inside = entry < plane
    image = entry // queries // capacity
    count = tl.load(Starts + image + 1, inside, 0) - tl.load(Starts + image, inside, 0)
    real = entry // queries % capacity < count

    cross_entropy = tl.zeros([BLOCK_PARTS, BLOCK_N], tl.float32)
    overlap = tl.zeros([BLOCK_PARTS, BLOCK_N], tl.float32)
    total = tl.zeros([BLOCK_PARTS, BLOCK_N], tl.float32)
    for first in range(0, parts, BLOCK_PARTS):
        part = first + tl.arange(0, BLOCK_PARTS)[:, None]
        Sums = Parts + 3 * plane * part + entry[None, :]
        wanted = (part < parts) & real[None, :]
        cross_entropy += tl.load(Sums, wanted, 0.0)
        overlap += tl.load(Sums + plane, wanted, 0.0)
        total += tl.load(Sums + 2 * plane, wanted, 0.0)
    dice = 1 - (2 * tl.sum(overlap, 0) + 1) / (tl.sum(total, 0) + 1)
    cost = cost_mask * tl.sum(cross_entropy, 0) / points + cost_dice * dice
    tl.store(Cost + entry, tl.where(real, cost, 0.0), inside)


def forward(inputs: Inputs, cost: Tensor) -> None:
    """Fills the costs [B, T, Q]."""
    images, queries, height, width = inputs.masks.shape
    point_sets, points, _ = inputs.points.shape
    points_stride = 0 if point_sets == 1 else 2 * points
    parts = ceil_div(points, _POINTS_PER_PART)
    sums = cost.new_empty(parts, 3, *cost.shape)
    options = tiling("mask_cost", cost.device)
    mask_cost_parts[(images * ceil_div(queries, options["BLOCK_Q"]) * parts,)](
        *contiguous(inputs.masks, inputs.target_masks, inputs.starts, inputs.points), sums,
        images, queries, inputs.capacity, points, points_stride, height, width, *inputs.target_masks.shape[1:],
        NEAREST=inputs.nearest, PART=_POINTS_PER_PART, **options,
    )  # fmt: skip
    mask_cost_finish[(ceil_div(cost.numel(), _BLOCK_N),)](
        sums, inputs.starts.contiguous(), cost, parts, images, queries, inputs.capacity, points,
        inputs.cost_mask, inputs.cost_dice, BLOCK_PARTS=_BLOCK_PARTS, BLOCK_N=_BLOCK_N,
    )  # fmt: skip

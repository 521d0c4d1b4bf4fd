"""One layer's point-sampled mask losses: one launch forward and three backward.

Several points may share a pixel. Their gradients are added as integers, which give the same bits in any order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdetr.reference.mask_loss import Inputs

from .launching import ceil_div, contiguous
from .point_sampling import corner_weight, is_on_mask, load_points, paired_row, pixel_before, sample, softplus
from .tiling import tiling

# The integer for a pair's steepest possible slope. It leaves room for 2^23 points on one pixel.
_FULL_SCALE = tl.constexpr(2.0**40)
_BLOCK_POINTS, _BLOCK_PIXELS, _BLOCK_PAIRS = 512, 2048, 128


@triton.jit(
    do_not_specialize=["images", "queries", "height", "width", "target_height", "target_width", "pairs", "points"],
    do_not_specialize_on_alignment=["Masks", "TargetMasks", "Pairs", "Points"],
)
def mask_loss_forward(
    Masks: tl.tensor, TargetMasks: tl.tensor, Starts: tl.tensor, Pairs: tl.tensor, Points: tl.tensor,
    Losses: tl.tensor, Sampled: tl.tensor, DiceTerms: tl.tensor,
    images: tl.tensor, queries: tl.tensor, height: tl.tensor, width: tl.tensor,
    target_height: tl.tensor, target_width: tl.tensor, pairs: tl.tensor, points: tl.tensor,
    NEAREST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes one pair. It keeps what it sampled, so that the backward pass needs neither mask."""
    pair = tl.program_id(0).to(tl.int64)
    row = paired_row(Pairs, pair, pairs, images, queries)
    image = row // queries
    target = tl.load(Pairs + 2 * pairs + pair)
    start = tl.load(Starts + image)
    is_valid = (image == tl.load(Pairs + pair)) & (row % queries == tl.load(Pairs + pairs + pair))
    is_valid &= (target >= 0) & (target < tl.load(Starts + image + 1) - start)
    Masks += row * height * width
    TargetMasks += (start + target) * target_height * target_width
    Points += pair * points * 2
    Sampled += pair * points * 2

    cross_entropy = tl.zeros([BLOCK], tl.float32)
    overlap = tl.zeros([BLOCK], tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(0, points, BLOCK):
        point = first + tl.arange(0, BLOCK)
        inside = point < points
        x, y = load_points(Points, point, inside)
        logits = tl.where(is_valid, sample(Masks, x, y, inside, height, width, False), float("nan"))
        truth = sample(TargetMasks, x, y, inside & is_valid, target_height, target_width, NEAREST)
        tl.store(Sampled + point, logits, inside)
        tl.store(Sampled + points + point, truth, inside)
        p = tl.where(inside, tl.sigmoid(logits), 0.0)
        cross_entropy += tl.where(inside, softplus(logits) - logits * truth, 0.0)
        overlap += p * truth
        total += p + truth

    numerator = 2 * tl.sum(overlap) + 1
    denominator = tl.sum(total) + 1
    tl.store(Losses + pair, tl.sum(cross_entropy) / points)
    tl.store(Losses + pairs + pair, 1 - numerator / denominator)
    tl.store(DiceTerms + 2 * pair, numerator)
    tl.store(DiceTerms + 2 * pair + 1, denominator)


@triton.jit(
    do_not_specialize=["height", "width", "points", "grad_loss_stride", "grad_pair_stride"],
    do_not_specialize_on_alignment=["Points", "GradLosses"],
)
def mask_loss_scatter(
    Points: tl.tensor, Sampled: tl.tensor, DiceTerms: tl.tensor, GradLosses: tl.tensor,
    Sums: tl.tensor, Bounds: tl.tensor, height: tl.tensor, width: tl.tensor, points: tl.tensor,
    grad_loss_stride: tl.tensor, grad_pair_stride: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program adds the slopes at BLOCK points of one pair to that pair's Sums [h, w], as shares of its bound."""
    blocks = tl.cdiv(points, BLOCK)
    pair = (tl.program_id(0) // blocks).to(tl.int64)
    point = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = point < points
    numerator = tl.load(DiceTerms + 2 * pair)
    denominator = tl.load(DiceTerms + 2 * pair + 1)
    cross_entropy_weight = tl.load(GradLosses + pair * grad_pair_stride) / points
    dice_weight = tl.load(GradLosses + pair * grad_pair_stride + grad_loss_stride) / denominator
    # No slope is steeper. If one is not finite, nor is this, and so the pair's whole gradient shows it.
    bound = tl.abs(cross_entropy_weight) + tl.abs(dice_weight)
    tl.store(Bounds + pair, bound, tl.program_id(0) % blocks == 0)

    if (bound > 0) & (bound < float("inf")):
        p = tl.sigmoid(tl.load(Sampled + pair * points * 2 + point, inside, 0.0))
        truth = tl.load(Sampled + pair * points * 2 + points + point, inside, 0.0)
        slope = cross_entropy_weight * (p - truth) + dice_weight * p * (1 - p) * (numerator / denominator - 2 * truth)
        scaled = slope / bound * _FULL_SCALE

        x, y = load_points(Points + pair * points * 2, point, inside)
        left, right = pixel_before(x, width)
        top, down = pixel_before(y, height)
        for corner in tl.static_range(4):
            line = top + corner // 2
            column = left + corner % 2
            share = (scaled * corner_weight(down, right, corner)).to(tl.int64)
            wanted = inside & is_on_mask(line, column, height, width)
            tl.atomic_add(Sums + pair * height * width + (line * width + column), share, wanted, sem="relaxed")


@triton.jit
def _next_pair(
    Pairs: tl.tensor, row: tl.tensor, start: tl.tensor, pairs: tl.tensor, images: tl.tensor, queries: tl.tensor,
    BLOCK_PAIRS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The first pair from `start` on that names this prediction, or `pairs`."""
    found = tl.zeros([BLOCK_PAIRS], tl.int32) + pairs
    for first in range(start, pairs, BLOCK_PAIRS):
        pair = first + tl.arange(0, BLOCK_PAIRS)
        found = tl.where(paired_row(Pairs, pair, pairs, images, queries) == row, tl.minimum(found, pair), found)
    return tl.min(found)


@triton.jit(do_not_specialize=["images", "queries", "pixels", "pairs"], do_not_specialize_on_alignment=["Pairs"])
def mask_loss_gradient(
    Pairs: tl.tensor, Sums: tl.tensor, Bounds: tl.tensor, GradMasks: tl.tensor,
    images: tl.tensor, queries: tl.tensor, pixels: tl.tensor, pairs: tl.tensor,
    BLOCK: tl.constexpr, BLOCK_PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    """One program writes BLOCK pixels of one prediction's gradient, from the pairs that name it: mostly none."""
    blocks = tl.cdiv(pixels, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    pixel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    gradient = tl.zeros([BLOCK], tl.float32)
    pair = _next_pair(Pairs, row, 0, pairs, images, queries, BLOCK_PAIRS)
    while pair < pairs:
        sums = tl.load(Sums + pair.to(tl.int64) * pixels + pixel, pixel < pixels, 0)
        gradient += sums.to(tl.float32) * (1 / _FULL_SCALE) * tl.load(Bounds + pair)
        pair = _next_pair(Pairs, row, pair + 1, pairs, images, queries, BLOCK_PAIRS)
    tl.store(GradMasks + row * pixels + pixel, gradient, pixel < pixels)


def forward(inputs: Inputs, losses: Tensor, sampled: Tensor, dice_terms: Tensor, like_masks: Tensor) -> None:
    """Fills the losses [2, P], the sampled logits and targets [P, 2, K], and Dice's numerators and denominators."""
    pairs, points, _ = inputs.points.shape
    mask_loss_forward[(pairs,)](
        *contiguous(inputs.masks, inputs.target_masks, inputs.starts, inputs.pairs, inputs.points),
        losses, sampled, dice_terms, *inputs.masks.shape, *inputs.target_masks.shape[1:], pairs, points,
        NEAREST=inputs.nearest, **tiling("mask_loss", losses.device),
    )  # fmt: skip


def backward(
    pairs: Tensor, points: Tensor, sampled: Tensor, dice_terms: Tensor, like_masks: Tensor, grad_losses: Tensor,
    grad_masks: Tensor,
) -> None:  # fmt: skip
    """Fills the gradient of the masks."""
    images, queries, height, width = grad_masks.shape
    pair_count, point_count, _ = points.shape
    sums = points.new_zeros(pair_count, height, width, dtype=torch.int64)
    bounds = points.new_empty(pair_count)
    mask_loss_scatter[(pair_count * ceil_div(point_count, _BLOCK_POINTS),)](
        *contiguous(points, sampled, dice_terms), grad_losses, sums, bounds, height, width, point_count,
        *grad_losses.stride(), BLOCK=_BLOCK_POINTS,
    )  # fmt: skip
    mask_loss_gradient[(images * queries * ceil_div(height * width, _BLOCK_PIXELS),)](
        pairs.contiguous(), sums, bounds, grad_masks, images, queries, height * width, pair_count,
        BLOCK=_BLOCK_PIXELS, BLOCK_PAIRS=_BLOCK_PAIRS,
    )  # fmt: skip

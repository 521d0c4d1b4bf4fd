"""The point-sampled mask cost of one layer, for all its images at once."""

from functools import partial

import torch
from torch import Tensor

from fastdetr.cpu import point_masks as cpu
from fastdetr.ops.machinery.library import launched_by
from fastdetr.ops.machinery.masks import (
    SAMPLINGS,
    Problem,
    checked_points,
    masks_of,
    samples_with_targets,
    variant_with_targets,
)
from fastdetr.ops.machinery.samples import Draw
from fastdetr.ops.machinery.validation import check_choice
from fastdetr.ops.registry import Op
from fastdetr.reference import mask_cost as reference
from fastdetr.reference.mask_cost import Inputs
from fastdetr.reference.precision import at_least_fp32
from fastdetr.structures.targets import Targets


def mask_cost(
    masks: Tensor,
    targets: Targets,
    points: Tensor,
    *,
    cost_mask: float = 5,
    cost_dice: float = 5,
    sampling: str = "bilinear",
) -> Tensor:
    """Computes the cross-entropy and Dice cost of giving each of an image's target masks to each of its queries.

    It takes one layer, because stacking the layers' masks would cost more than the cost itself.

    Args:
        masks: Logits [B, Q, h, w]. They cover the same area as the targets, at any resolution.
        targets: Of B images, with capacity T and with masks.
        points: [B, K, 2], or [1, K, 2] for the whole batch: (x, y), where a mask spans 0 to 1.
        cost_mask: The weight of the mean binary cross-entropy.
        cost_dice: The weight of the Dice loss.
        sampling: How the targets are read: "bilinear" or "nearest". Predictions are always read bilinearly.

    Returns:
        fp32 [B, Q, T] without a gradient, stored target-major, and zero past each image's count.
    """
    check_choice("sampling", sampling, SAMPLINGS)
    truth = masks_of(targets, masks)
    inputs = Inputs(
        masks=masks.detach(),
        target_masks=truth.values,
        starts=truth.starts,
        points=checked_points("points", points, masks, sets=(masks.shape[0], 1)),
        capacity=targets.labels.shape[1],
        nearest=sampling == "nearest",
        cost_mask=float(cost_mask),
        cost_dice=float(cost_dice),
    )
    if truth.values.shape[0] == 0:
        return at_least_fp32(masks.new_zeros(masks.shape[0], inputs.capacity, masks.shape[1])).mT
    return OP(inputs).mT


@launched_by("mask_cost", "fastdetr.kernels.mask_cost.forward")
def _forward(inputs: Inputs) -> Tensor:
    images, queries = inputs.masks.shape[:2]
    return inputs.masks.new_empty(images, inputs.capacity, queries, dtype=torch.float32)


def _sample(draw: Draw, problem: Problem) -> Inputs:
    points = problem.point_sets(draw, 1 if problem.nearest else 3)
    capacity = draw.length(problem.capacity)
    return Inputs(problem.masks(draw), *problem.targets(draw), points, capacity, problem.nearest, 5.0, 2.0)


OP: Op[Inputs, Tensor] = Op(
    name="mask_cost",
    reference=reference.mask_cost,
    kernel=_forward,
    cpu=cpu.mask_cost,
    samples=partial(samples_with_targets, _sample, rounds_to_dtype=False),
    variant=variant_with_targets,
)

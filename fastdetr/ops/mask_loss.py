"""The point-sampled mask losses of one layer's pairs."""

from functools import partial

import torch
from torch import Tensor

from fastdetr.cpu import point_masks as cpu
from fastdetr.ops.machinery.library import differentiable, launched_by
from fastdetr.ops.machinery.masks import (
    SAMPLINGS,
    Problem,
    checked_pairs,
    checked_points,
    masks_of,
    samples_with_targets,
    variant_with_targets,
)
from fastdetr.ops.machinery.samples import Draw
from fastdetr.ops.machinery.validation import check_choice, unsupported_dtype
from fastdetr.ops.registry import Op
from fastdetr.reference import mask_loss as reference
from fastdetr.reference.mask_loss import Inputs
from fastdetr.runtime.backends import on_host
from fastdetr.structures.targets import Targets

_MOST_POINTS = 2**22
_NO_QUERY = -1


def mask_loss(masks: Tensor, targets: Targets, pairs: Tensor, points: Tensor, *, sampling: str = "bilinear") -> Tensor:
    """Computes each pair's mean binary cross-entropy and Dice loss, on that pair's own points.

    A pair with the query -1, which a failed matching gives, gets NaN losses. So does any pair that is out of range on
    a GPU; on the CPU those raise ValueError.

    Args:
        masks: Logits [B, Q, h, w]. They cover the same area as the targets, at any resolution.
        targets: Of B images, with masks.
        pairs: Integers [3, P]: each pair's image, its query, and its target within that image. Any may repeat.
        points: [P, K, 2]: (x, y), where a mask spans 0 to 1.
        sampling: How the targets are read: "bilinear" or "nearest". Predictions are always read bilinearly.

    Returns:
        fp32 [2, P]: the cross-entropies and the Dice losses.
    """
    check_choice("sampling", sampling, SAMPLINGS)
    truth = masks_of(targets, masks)
    pairs = checked_pairs(pairs, masks)
    if pairs.shape[1] > 0 and truth.values.shape[0] == 0:
        raise ValueError(f"there are {pairs.shape[1]} pairs, but no targets")
    points = checked_points("points", points, masks, sets=(pairs.shape[1],))
    inputs = Inputs(masks, truth.values, truth.starts, pairs, points, nearest=sampling == "nearest")
    if on_host(pairs):
        for image, query, target in pairs.T[~reference.valid_pairs(inputs)].tolist():
            if query != _NO_QUERY:
                sizes = f"{masks.shape[1]} queries and {list(truth.counts)} targets"
                raise ValueError(f"image {image}, query {query}, target {target} is not a pair: there are {sizes}")
    return OP(inputs)


def _declines(inputs: Inputs) -> str | None:
    if inputs.points.shape[1] > _MOST_POINTS:
        return f"it takes at most {_MOST_POINTS} points a pair"
    return unsupported_dtype(inputs.masks)


@launched_by("mask_loss", "fastdetr.kernels.mask_loss.forward")
def _forward(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    pairs, points, _ = inputs.points.shape
    fp32 = partial(inputs.masks.new_empty, dtype=torch.float32)
    # It holds no values. It tells the backward pass the masks' shape and dtype, without keeping them alive.
    like_masks = inputs.masks.new_empty(*inputs.masks.shape, 0)
    return fp32((2, pairs)), fp32((pairs, 2, points)), fp32((pairs, 2)), like_masks


@launched_by("mask_loss_backward", "fastdetr.kernels.mask_loss.backward")
def _backward(
    pairs: Tensor, points: Tensor, sampled: Tensor, dice_terms: Tensor, like_masks: Tensor, grad_losses: Tensor
) -> Tensor:
    return like_masks.new_empty(like_masks.shape[:-1])


_with_saved = differentiable(
    _forward, _backward, outputs=["losses", "sampled", "dice_terms", "like_masks"], gradients=["masks"]
)


def _kernel(inputs: Inputs) -> Tensor:
    losses, *_ = _with_saved(inputs)
    return losses


def _sample(draw: Draw, problem: Problem) -> Inputs:
    pairs = problem.pairs(draw)
    points = problem.point_sets(draw, pairs.shape[1])
    return Inputs(problem.masks(draw), *problem.targets(draw), pairs, points, problem.nearest)


OP: Op[Inputs, Tensor] = Op(
    name="mask_loss",
    reference=reference.mask_loss,
    kernel=_kernel,
    cpu=cpu.mask_loss,
    samples=partial(samples_with_targets, _sample, rounds_to_dtype=True),
    gradients=("masks",),
    declines=_declines,
    variant=variant_with_targets,
)

"""The original DETR's mask losses, on masks upsampled to the targets' size."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastdetr.losses.matcher import Outputs
from fastdetr.nn.mask_head import masks_of
from fastdetr.reference.class_loss import focal_loss
from fastdetr.structures.results import Indices

_PIXELS_PER_STEP = 1 << 22


def mask_losses(outputs: Outputs, masks: Sequence[Tensor], indices: Indices) -> Tensor:
    """Returns [2]: the focal and the dice loss, each summed over all pairs.

    No padding counts if the outputs tell each image's part, by `mask_sizes` or `mask_source`. Otherwise the targets
    are padded with background to the largest of them, as in the original.

    Args:
        outputs: One layer's, with `pred_masks` or `mask_source`.
        masks: Each image's target masks, [T, H, W].
        indices: The matcher's pairs.
    """
    sizes = [(mask.shape[1], mask.shape[2]) for mask in masks]
    if "mask_sizes" not in outputs and "mask_source" not in outputs:
        sizes = [(max(height for height, _ in sizes), max(width for _, width in sizes))] * len(sizes)
    sums = []
    for image, (queries, matched) in enumerate(indices):
        if len(queries) == 0:
            continue
        logits = masks_of(outputs, image, queries, sizes)
        truth = masks[image][matched.to(masks[image].device)].to(logits.device)
        height, width = sizes[image]
        if truth.shape[1:] != (height, width):
            truth = F.pad(truth, (0, width - truth.shape[2], 0, height - truth.shape[1]))
        # Full-size maps are most of a step's memory, so only a few exist at a time.
        step = max(1, _PIXELS_PER_STEP // truth[0].numel())
        for some_logits, some_truth in zip(logits.split(step), truth.split(step), strict=True):
            sums.append(
                checkpoint(_focal_and_dice, some_logits, some_truth, use_reentrant=False, preserve_rng_state=False)
            )
    if not sums:  # every parameter must still get a gradient
        any_query = indices[0][0].new_zeros(1)
        return masks_of(outputs, 0, any_query, sizes).float().sum().expand(2) * 0
    return torch.stack(sums).sum(0)


def _focal_and_dice(logits: Tensor, truth: Tensor) -> Tensor:
    logits = F.interpolate(logits[None].float(), truth.shape[1:], mode="bilinear")[0].flatten(1)
    truth = truth.flatten(1).float()
    p = logits.sigmoid()
    dice = 1 - (2 * (p * truth).sum(1) + 1) / (p.sum(1) + truth.sum(1) + 1)
    focal = focal_loss(logits, truth, alpha=0.25, gamma=2.0).mean(1)
    return torch.stack([focal.sum(), dice.sum()])

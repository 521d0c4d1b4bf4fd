from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastdetr.nn.mask_head import masks_of
from fastdetr.reference.class_loss import ClassLoss, binary_loss

_FOCAL = ClassLoss.named("focal")
_PIXELS_PER_STEP = 1 << 22


def mask_losses(
    outputs: Mapping[str, Any], masks: Sequence[Tensor], indices: Sequence[tuple[Tensor, Tensor]]
) -> Tensor:
    """The sums of the focal and dice losses over all pairs, each image without its padding."""
    sizes = [(mask.shape[1], mask.shape[2]) for mask in masks]
    sums = []
    for image, (queries, matched) in enumerate(indices):
        if len(queries):
            logits, truth = masks_of(outputs, image, queries, sizes), masks[image][matched]
            step = max(1, _PIXELS_PER_STEP // truth[0].numel())
            # Full-size maps are most of a step's memory, so only a few exist at a time.
            parts = zip(logits.split(step), truth.to(logits.device).split(step), strict=True)
            sums += [
                checkpoint(_focal_and_dice, *part, use_reentrant=False, preserve_rng_state=False) for part in parts
            ]
    if not sums:  # every parameter must still get a gradient
        return masks_of(outputs, 0, indices[0][0].new_zeros(1), sizes).float().sum().expand(2) * 0
    return torch.stack(sums).sum(0)


def _focal_and_dice(logits: Tensor, truth: Tensor) -> Tensor:
    logits = F.interpolate(logits[None].float(), truth.shape[1:], mode="bilinear")[0].flatten(1)
    truth = truth.flatten(1).float()
    p = logits.sigmoid()
    dice = 1 - (2 * (p * truth).sum(1) + 1) / (p.sum(1) + truth.sum(1) + 1)
    return torch.stack([binary_loss(logits, truth, _FOCAL).mean(1).sum(), dice.sum()])

"""The cross-entropy and Dice losses of matched masks, each on its own points (Cheng et al., 2022)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdetr.reference.point_sampling import SampleEach, paired_masks, sample, sample_each


class Inputs(NamedTuple):
    masks: Tensor  # logits [B, Q, h, w]
    target_masks: Tensor  # boolean or fp32 [N, H, W]
    starts: Tensor  # int64 [B + 1]: image b has the targets from starts[b] up to starts[b + 1]
    pairs: Tensor  # int64 [3, P]: the image, the query, and the target within that image
    points: Tensor  # fp32 [P, K, 2]
    nearest: bool


def mask_loss(inputs: Inputs, sample_predictions: SampleEach = sample_each) -> Tensor:
    """Returns each pair's cross-entropy and Dice losses [2, P]. A pair that is out of range gets NaN."""
    is_valid = valid_pairs(inputs)
    logits = sample_predictions(paired_masks(inputs.masks, inputs.pairs), inputs.points)
    logits = logits * torch.where(is_valid, 1.0, torch.nan)[:, None]
    images, _, targets = inputs.pairs * is_valid
    rows = (inputs.starts[images] + targets) * is_valid
    truth = sample(inputs.target_masks, rows, inputs.points, inputs.nearest).to(logits.dtype)

    cross_entropy = F.binary_cross_entropy_with_logits(logits, truth, reduction="none").mean(1)
    p = logits.sigmoid()
    dice = 1 - (2 * (p * truth).sum(1) + 1) / (p.sum(1) + truth.sum(1) + 1)
    return torch.stack([cross_entropy, dice])


def valid_pairs(inputs: Inputs) -> Tensor:
    """Returns boolean [P]: the pairs whose image, query and target exist."""
    images, queries, targets = inputs.pairs
    known_images = images.clamp(0, inputs.masks.shape[0] - 1)
    counts = inputs.starts.diff()[known_images]
    return (
        (inputs.pairs >= 0).all(0) & (images == known_images) & (queries < inputs.masks.shape[1]) & (targets < counts)
    )

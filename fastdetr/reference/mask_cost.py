"""The cost of pairing a predicted mask with a target, on points that they share (Cheng et al., 2022)."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdetr.reference.point_sampling import sample
from fastdetr.reference.precision import at_least_fp32


class Inputs(NamedTuple):
    masks: Tensor  # logits [B, Q, h, w]
    target_masks: Tensor  # boolean or fp32 [N, H, W]
    starts: Tensor  # int64 [B + 1]: image b has the targets from starts[b] up to starts[b + 1]
    points: Tensor  # fp32 [B or 1, K, 2]
    capacity: int
    nearest: bool
    cost_mask: float
    cost_dice: float


def mask_cost(inputs: Inputs) -> Tensor:
    """Returns the costs [B, T, Q]. They are zero past each image's count."""
    images, queries = inputs.masks.shape[:2]
    device = inputs.masks.device
    points = inputs.points[:, None]
    query_rows = torch.arange(images * queries, device=device).view(images, queries)
    logits = at_least_fp32(sample(inputs.masks.flatten(0, 1), query_rows, points))

    target_rows = inputs.starts[:-1, None] + torch.arange(inputs.capacity, device=device)
    is_padding = target_rows >= inputs.starts[1:, None]
    truth = sample(inputs.target_masks, target_rows.masked_fill(is_padding, 0), points, inputs.nearest)
    return pair_cost(inputs, logits, truth.to(logits.dtype)).masked_fill(is_padding[..., None], 0)


def pair_cost(inputs: Inputs, logits: Tensor, truth: Tensor) -> Tensor:
    """Returns the costs [..., T, Q] of sampled logits [..., Q, K] against sampled targets [..., T, K]."""
    p = logits.sigmoid()
    with torch.autocast(logits.device.type, enabled=False):
        logits_on_target = truth @ logits.mT
        overlap = truth @ p.mT
    softplus = logits.relu() - logits.abs().sigmoid().log()  # on a CPU, several times as fast as PyTorch's own
    cross_entropy = (softplus.sum(-1)[..., None, :] - logits_on_target) / logits.shape[-1]
    dice = 1 - (2 * overlap + 1) / (p.sum(-1)[..., None, :] + truth.sum(-1)[..., None] + 1)
    return inputs.cost_mask * cross_entropy + inputs.cost_dice * dice

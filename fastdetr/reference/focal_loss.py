"""RetinaNet's classification loss, from integer labels."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdetr.reference import class_loss
from fastdetr.reference.precision import at_least_fp32

IGNORED = -2


class Inputs(NamedTuple):
    logits: Tensor  # [B, A, C]
    labels: Tensor  # int64 [B, A]: a class, -1 for background or -2 to ignore
    alpha: float
    gamma: float


def focal_loss(inputs: Inputs) -> Tensor:
    """Returns each image's sum over anchors and classes, [B]."""
    logits = at_least_fp32(inputs.logits)
    one_hot = inputs.labels[..., None] == torch.arange(logits.shape[2], device=logits.device)
    losses = class_loss.focal_loss(logits, one_hot.to(logits.dtype), inputs.alpha, inputs.gamma)
    return (losses.sum(2) * anchor_weights(inputs)).sum(1)


def anchor_weights(inputs: Inputs) -> Tensor:
    """Returns [B, A]: 1 for an anchor that counts, 0 for an ignored one, and NaN for a label out of range."""
    invalid = (inputs.labels < IGNORED) | (inputs.labels >= inputs.logits.shape[2])
    return (inputs.labels != IGNORED).float().masked_fill(invalid, torch.nan)

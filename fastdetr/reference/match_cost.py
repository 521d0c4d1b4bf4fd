"""The cost of pairing a query with a target (Carion et al., 2020; Zhu et al., 2021 for the focal form)."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdetr.reference.box_iou import Corners, iou_and_giou
from fastdetr.reference.precision import at_least_fp32


class Inputs(NamedTuple):
    logits: Tensor  # [L, B, Q, C]
    coords: Tensor  # [L, B, Q, 4]
    labels: Tensor  # int64 [B, T]
    target_coords: Tensor  # fp32 [B, T, 4]
    counts: Tensor  # int64 [B]
    focal: bool
    cost_class: float
    cost_l1: float
    cost_giou: float
    alpha: float
    gamma: float
    iou_eps: float


def match_cost(inputs: Inputs) -> Tensor:
    """Returns the costs [L, B, T, Q]. They are zero past each image's count, and NaN for a label out of range."""
    layers, _, queries, classes = inputs.logits.shape
    labels = inputs.labels.clamp(0, classes - 1)
    logits = at_least_fp32(inputs.logits)
    scores = logits if inputs.focal else logits.softmax(-1)
    label_scores = scores.transpose(2, 3).gather(2, labels[None, :, :, None].expand(layers, -1, -1, queries))
    predicted = at_least_fp32(inputs.coords)[:, :, None]
    cost = _pair_cost(inputs, label_scores, predicted, inputs.target_coords[:, :, None])

    is_padding = torch.arange(labels.shape[1], device=labels.device) >= inputs.counts[:, None]
    cost = cost.masked_fill((labels != inputs.labels)[..., None], torch.nan)
    return cost.masked_fill(is_padding[..., None], 0).contiguous()


def _pair_cost(inputs: Inputs, label_scores: Tensor, predicted: Tensor, truth: Tensor) -> Tensor:
    """Returns the cost [...] of pairs with coords [..., 4].

    `label_scores` [...] are the logits of the pairs' labels for the focal cost, and otherwise their probabilities.
    """
    class_cost = _focal_cost(label_scores, inputs.alpha, inputs.gamma) if inputs.focal else -label_scores
    l1 = (predicted - truth).abs().sum(-1)
    cost = inputs.cost_class * class_cost + inputs.cost_l1 * l1
    if inputs.cost_giou == 0:  # the coords may be line segments
        return cost
    _, giou = iou_and_giou(Corners.from_centres(predicted), Corners.from_centres(truth), inputs.iou_eps)
    return cost - inputs.cost_giou * giou


def _focal_cost(logits: Tensor, alpha: float, gamma: float) -> Tensor:
    p = logits.sigmoid()
    not_p = (-logits).sigmoid()
    loss_as_positive = -alpha * not_p**gamma * (p + 1e-8).log()
    loss_as_negative = -(1 - alpha) * p**gamma * (not_p + 1e-8).log()
    return loss_as_positive - loss_as_negative

"""Anchor-to-target assignment by IoU, as in Faster R-CNN and RetinaNet."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdetr.reference.box_iou import Corners

BELOW_LOW = -1
BETWEEN = -2


class Inputs(NamedTuple):
    anchors: Tensor  # fp32 [A, 4] as (x1, y1, x2, y2)
    boxes: Tensor  # fp32 [B, T, 4], likewise
    counts: Tensor  # int64 [B]
    low: float
    high: float
    low_quality: bool


def match_anchors(inputs: Inputs) -> Tensor:
    """Returns int64 [B, A]: each anchor's target, or BELOW_LOW or BETWEEN."""
    images, capacity, _ = inputs.boxes.shape
    matches = inputs.counts.new_full((images, len(inputs.anchors)), BELOW_LOW)
    if capacity == 0 or len(inputs.anchors) == 0:
        return matches
    anchors = Corners(*inputs.anchors.unbind(1))
    slots = torch.arange(capacity, device=matches.device)[:, None]
    for image in range(images):  # one [T, A] matrix at a time, since it can take gigabytes
        is_real = slots < inputs.counts[image]
        boxes = Corners(*inputs.boxes[image, :, None].unbind(2))
        iou = anchor_iou(boxes, anchors).where(is_real, -1)
        best_iou, best_target = iou.max(0)
        is_best_for_a_target = ((iou == iou.amax(1, keepdim=True)) & is_real).any(0)
        matches[image] = apply_thresholds(inputs, best_iou, best_target, is_best_for_a_target)
    return matches


def anchor_iou(boxes: Corners, anchors: Corners) -> Tensor:
    """The IoU in torchvision's order of operations, so that the same anchors tie."""
    width = torch.minimum(boxes.x2, anchors.x2) - torch.maximum(boxes.x1, anchors.x1)
    height = torch.minimum(boxes.y2, anchors.y2) - torch.maximum(boxes.y1, anchors.y1)
    intersection = width.clamp(min=0) * height.clamp(min=0)
    return intersection / (boxes.area() + anchors.area() - intersection)


def apply_thresholds(inputs: Inputs, best_iou: Tensor, best_target: Tensor, is_best_for_a_target: Tensor) -> Tensor:
    """Turns each anchor's best target [A] into its match [A]."""
    matched = best_iou >= inputs.high
    if inputs.low_quality:
        matched = matched | is_best_for_a_target
    return best_target.where(matched, torch.where(best_iou < inputs.low, BELOW_LOW, BETWEEN))

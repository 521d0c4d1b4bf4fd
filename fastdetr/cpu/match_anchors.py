"""Anchor assignment on a CPU: one target at a time, so that no anchors x targets matrix leaves the cache."""

import torch
from torch import Tensor

from fastdetr.reference.box_iou import Corners
from fastdetr.reference.match_anchors import BELOW_LOW, Inputs, anchor_iou, apply_thresholds


def match_anchors(inputs: Inputs) -> Tensor:
    """Gives the reference's result."""
    count = len(inputs.anchors)
    matches = inputs.counts.new_full((len(inputs.counts), count), BELOW_LOW)
    if count == 0:
        return matches
    anchors = Corners(*inputs.anchors.T.contiguous())
    for image, targets in enumerate(inputs.counts.tolist()):
        best_iou = inputs.anchors.new_full((count,), -1)
        best_target = matches.new_zeros(count)
        # How far each anchor is below the best anchor of some target. Zero means that it ties with it.
        smallest_gap = inputs.anchors.new_ones(count)
        for target, box in enumerate(inputs.boxes[image, : max(targets, 0)]):
            iou = anchor_iou(Corners(*box), anchors)
            best_target.masked_fill_(iou > best_iou, target)
            torch.maximum(best_iou, iou, out=best_iou)
            torch.minimum(smallest_gap, iou.max() - iou, out=smallest_gap)
        matches[image] = apply_thresholds(inputs, best_iou, best_target, smallest_gap == 0)
    return matches

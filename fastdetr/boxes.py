"""Box geometry. Coordinates come first here, [4, ...], so that every operation is a dense one."""

import torch
from torch import Tensor

# Smaller areas count as empty. Their square, which a gradient needs, is still a normal fp32 number.
EMPTY_AREA = 1e-18


def corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """(cx, cy, w, h) [4, ...] to the top-left and bottom-right corners, each [2, ...]."""
    centre, size = boxes.chunk(2)
    return centre.add(size, alpha=-0.5), centre.add(size, alpha=0.5)


def iou_and_giou(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Of broadcastable (cx, cy, w, h) boxes [4, ...]. Empty boxes give finite values and gradients."""
    first_low, first_high = corners(first)
    second_low, second_high = corners(second)
    shared = _area((torch.minimum(first_high, second_high) - torch.maximum(first_low, second_low)).clamp(min=0))
    hull = _area(torch.maximum(first_high, second_high) - torch.minimum(first_low, second_low))
    union = _area(first_high - first_low) + _area(second_high - second_low) - shared
    iou = shared / _divisor(union)
    return iou, iou - (hull - union) / _divisor(hull)


def _area(size: Tensor) -> Tensor:
    width, height = size.unbind()
    return width * height


def _divisor(area: Tensor) -> Tensor:
    return torch.nn.functional.threshold(area, EMPTY_AREA, 1.0)

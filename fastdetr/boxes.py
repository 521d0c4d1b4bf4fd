"""Box geometry. Coordinates come first here, [4, ...], so that every operation is a dense one."""

import torch
from torch import Tensor

# Smaller areas count as empty. Their square, which a gradient needs, is still a normal fp32 number.
EMPTY_AREA = 1e-18


def corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """(cx, cy, w, h) [4, ...] to the top-left and bottom-right corners, each [2, ...]."""
    centre, size = boxes.chunk(2)
    return centre.add(size, alpha=-0.5), centre.add(size, alpha=0.5)


def iou_and_giou(first: Tensor, second: Tensor, gaps: Tensor) -> tuple[Tensor, Tensor]:
    """Of broadcastable (cx, cy, w, h) boxes [4, ...], given `gaps` = |first - second|, which L1 needs too.
    Empty boxes give finite values and gradients.

    Along an axis, let r be the larger of the centres' distance and half the sizes' difference. Then
    the overlap is the mean size less r, and the hull the mean size plus r. That takes half the
    operations of comparing corners.
    """
    offset, growth = gaps.chunk(2)
    first_size, second_size = first[2:], second[2:]
    reach = torch.maximum(offset, growth * 0.5)
    mean_size = first_size.lerp(second_size, 0.5)
    shared, hull = _area((mean_size - reach).clamp(min=0)), _area(mean_size + reach)
    union = _area(first_size) + _area(second_size) - shared
    iou = shared / _divisor(union)
    return iou, iou - (hull - union) / _divisor(hull)


def _area(size: Tensor) -> Tensor:
    width, height = size.unbind()
    return width * height


def _divisor(area: Tensor) -> Tensor:
    return torch.nn.functional.threshold(area, EMPTY_AREA, 1.0)

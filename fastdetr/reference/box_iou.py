"""Intersection over union, and its generalised form (Rezatofighi et al., 2019)."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

# Smaller areas count as empty. Their square, which a gradient needs, is still a normal fp32 number.
EMPTY_AREA = 1e-18


class Corners(NamedTuple):
    """Boxes as four tensors of one shape."""

    x1: Tensor
    y1: Tensor
    x2: Tensor
    y2: Tensor

    @classmethod
    def from_centres(cls, boxes: Tensor) -> Self:
        """From boxes [..., 4] as (cx, cy, w, h). A negative size, which D-FINE can predict, counts as zero."""
        cx, cy, width, height = boxes.unbind(-1)
        width = width.relu()
        height = height.relu()
        return cls(
            x1=cx.add(width, alpha=-0.5),
            y1=cy.add(height, alpha=-0.5),
            x2=cx.add(width, alpha=0.5),
            y2=cy.add(height, alpha=0.5),
        )

    def area(self) -> Tensor:
        """Width times height."""
        return (self.x2 - self.x1) * (self.y2 - self.y1)


def iou_and_giou(first: Corners, second: Corners, eps: float = 0.0) -> tuple[Tensor, Tensor]:
    """Returns the IoU and the GIoU of boxes that broadcast together. Empty boxes give finite values and gradients.

    `eps` is added to the areas that are divided by, as DINO and ultralytics do.
    """
    shared_width = torch.minimum(first.x2, second.x2) - torch.maximum(first.x1, second.x1)
    shared_height = torch.minimum(first.y2, second.y2) - torch.maximum(first.y1, second.y1)
    intersection = shared_width.clamp(min=0) * shared_height.clamp(min=0)
    union = first.area() + second.area() - intersection
    iou = intersection / _divisor(union, eps)

    hull_width = torch.maximum(first.x2, second.x2) - torch.minimum(first.x1, second.x1)
    hull_height = torch.maximum(first.y2, second.y2) - torch.minimum(first.y1, second.y1)
    hull = hull_width * hull_height
    return iou, iou - (hull - union) / _divisor(hull, eps)


def _divisor(area: Tensor, eps: float) -> Tensor:
    if eps:
        return area + eps
    return torch.threshold(area, EMPTY_AREA, 1.0)

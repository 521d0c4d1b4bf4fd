"""Box geometry. Coordinates come first here, [4, ...], so that every operation is a dense one."""

from typing import NamedTuple

import torch
from torch import Tensor

# Smaller areas count as empty. Their square, which a gradient needs, is still a normal fp32 number.
EMPTY_AREA = 1e-18


def corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """(cx, cy, w, h) [4, ...] to the top-left and bottom-right corners, each [2, ...]."""
    centre, size = boxes.chunk(2)
    return centre.add(size, alpha=-0.5), centre.add(size, alpha=0.5)


class Overlap(NamedTuple):
    """How two boxes lie; GIoU is `iou - slack`. Empty boxes give finite values and slopes. Not for autograd."""

    iou: Tensor
    slack: Tensor  # the part of the hull that neither box covers
    size: Tensor  # the first box's, [2, ...] like the next two
    inner: Tensor  # the intersection's sides, negative where the boxes are apart
    outer: Tensor  # the hull's
    union: Tensor  # as a divisor: 1 where it is empty
    hull: Tensor  # likewise

    @classmethod
    def of(cls, size: Tensor, other_size: Tensor, distance: Tensor) -> "Overlap":
        """From the boxes' sizes and their centres' distance on each axis, all broadcastable [2, ...].

        Along an axis, the intersection is the mean size less the distance, but at most either size, and the
        hull exceeds the mean size by as much as the intersection falls short of it. No corners are needed.
        """
        mean_size = size.lerp(other_size, 0.5)
        inner = (mean_size - distance).clamp_max_(size).clamp_max_(other_size)
        outer = inner.lerp(mean_size, 2)
        shared, hull = _area(inner.relu()), _area(outer)
        union = (_area(size) - shared).addcmul_(*other_size.unbind())
        uncovered = hull - union
        union, hull = torch.threshold_(union, EMPTY_AREA, 1), torch.threshold_(hull, EMPTY_AREA, 1)
        return cls(shared.div_(union), uncovered.div_(hull), size, inner, outer, union, hull)

    def loss_slopes(self, offset: Tensor, growth: Tensor) -> tuple[Tensor, Tensor]:
        """Of 1 - GIoU by the first box's centre and size, given how far they exceed the second's. Tied ends share."""
        per_union, per_hull = self.union.reciprocal(), self.hull.reciprocal()
        by_union = (self.iou * per_union).sub_(per_hull)
        against_inner = self.inner.flip(0).relu_().mul_(per_union.add_(by_union)).masked_fill_(self.inner < 0, 0)
        by_outer = self.outer.flip(0).mul_(per_hull.addcmul_(self.slack, per_hull, value=-1))
        # An end moves the hull where it lies outside the other box's end, and else the intersection.
        half_sum = by_outer.lerp(against_inner, 0.5)
        by_high = offset.add(growth, alpha=0.5).sign_().mul_(half_sum)
        by_low = offset.sub(growth, alpha=0.5).sign_().mul_(half_sum)
        by_centre = by_high + by_low
        by_size = by_outer.sub_(half_sum).add_(by_high.sub_(by_low), alpha=0.5).addcmul_(self.size.flip(0), by_union)
        return by_centre, by_size


def _area(size: Tensor) -> Tensor:
    return torch.mul(*size.unbind())

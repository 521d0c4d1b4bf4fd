"""Anchor-to-target assignment for a whole batch."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from fastdetr.cpu import match_anchors as cpu
from fastdetr.ops.machinery.library import launched_by
from fastdetr.ops.machinery.samples import Draw, Sample
from fastdetr.ops.machinery.validation import check_same_device
from fastdetr.ops.registry import Op
from fastdetr.reference import match_anchors as reference
from fastdetr.reference.match_anchors import Inputs
from fastdetr.structures.targets import Targets


def match_anchors(anchors: Tensor, targets: Targets, low: float, high: float, *, low_quality: bool = True) -> Tensor:
    """Gives what torchvision's `Matcher` gives on `box_iou`, without building the IoU matrix.

    Args:
        anchors: [A, 4] as (x1, y1, x2, y2), shared by all images.
        targets: Their `coords` are corners too, in the anchors' units.
        low: An anchor whose best IoU is below this is background.
        high: An anchor whose best IoU is at least this is matched.
        low_quality: Also match each anchor that ties for some target's best IoU.

    Returns:
        int64 [B, A]: the index of the anchor's best target if it is matched, -1 for background, and -2 in between.
    """
    if anchors.dim() != 2 or anchors.shape[1] != 4:
        raise ValueError(f"anchors must be [A, 4], got {tuple(anchors.shape)}")
    check_same_device(anchors=anchors, targets=targets.counts)
    if not 0 <= low <= high:
        raise ValueError(f"the thresholds must satisfy 0 <= low <= high, got {low} and {high}")
    anchors = anchors.detach().float()
    return OP(Inputs(anchors, targets.coords.detach(), targets.counts, float(low), float(high), low_quality))


@launched_by("match_anchors", "fastdetr.kernels.match_anchors.forward")
def _forward(inputs: Inputs) -> Tensor:
    return inputs.counts.new_empty(inputs.counts.shape[0], inputs.anchors.shape[0])


def _sample(draw: Draw, *, anchors: int, capacity: int, low_quality: bool) -> Inputs:
    def on_a_grid(*shape: int) -> Tensor:
        """Ties are then common, and exact in every precision."""
        corner = draw.integers(*shape, 2, high=12)
        return torch.cat([corner, corner + draw.integers(*shape, 2, low=1, high=7)], -1).float()

    capacity = draw.length(capacity)
    boxes = on_a_grid(3, capacity)
    return Inputs(on_a_grid(draw.length(anchors)), boxes, draw.counts(3, capacity), 0.411, 0.511, low_quality)


def _samples() -> Iterator[Sample]:
    yield Sample("low-quality matches", partial(_sample, anchors=700, capacity=6, low_quality=True))
    yield Sample("thresholds alone", partial(_sample, anchors=700, capacity=6, low_quality=False))
    yield Sample("RetinaNet", partial(_sample, anchors=200_000, capacity=50, low_quality=True), large=True)


OP: Op[Inputs, Tensor] = Op(
    name="match_anchors", reference=reference.match_anchors, kernel=_forward, cpu=cpu.match_anchors, samples=_samples
)

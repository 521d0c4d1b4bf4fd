from typing import Any

from torch import Tensor

from fastdetr.ops._library import define
from fastdetr.reference import match_anchors as reference
from fastdetr.runtime.backends import use_kernel
from fastdetr.structures.targets import Targets


def match_anchors(anchors: Tensor, targets: Targets, low: float, high: float, *, low_quality: bool = True) -> Tensor:
    """torchvision's `Matcher` on `box_iou`, for a whole batch: int64 [B, A].

    `anchors` [A, 4] and `targets.coords` are (x1, y1, x2, y2) in the same units. An anchor gets its
    best target's index at an IoU of `high` or more, -2 from `low` up, and -1 below. With
    `low_quality`, one that ties for any target's best IoU gets its index too.
    """
    if anchors.dim() != 2 or anchors.shape[1] != 4 or anchors.device != targets.coords.device:
        given = f"{tuple(anchors.shape)} on {anchors.device}"
        raise ValueError(f"anchors must be [A, 4] on {targets.coords.device}, got {given}")
    if not 0 <= low <= high:
        raise ValueError(f"the thresholds must satisfy 0 <= low <= high, got {low} and {high}")
    fused = use_kernel("match_anchors", anchors.device)
    return _op(
        anchors.detach().float(), targets.coords.detach(), targets.counts, float(low), float(high), low_quality, fused
    )


def _run(
    anchors: Tensor, boxes: Tensor, counts: Tensor, low: float, high: float, low_quality: bool, fused: bool
) -> Tensor:
    if not fused:
        return reference.match_anchors(anchors, boxes, counts, low, high, low_quality)
    from fastdetr.kernels import match_anchors as kernel

    return kernel.match_anchors(anchors, boxes, counts, low, high, low_quality)


def _fake(anchors: Tensor, boxes: Tensor, counts: Tensor, *_: Any) -> Tensor:
    return counts.new_empty(counts.shape[0], anchors.shape[0])


_op = define("match_anchors", _run, _fake)

"""Batched, differentiable IoU and GIoU, for building costs and losses."""

from torch import Tensor

from fastdetr.ops.machinery.validation import check_choice, check_same_device
from fastdetr.reference.box_iou import Corners, iou_and_giou
from fastdetr.reference.precision import at_least_fp32

BOX_FORMATS = ("cxcywh", "xyxy")


def box_iou(
    first: Tensor, second: Tensor, *, box_format: str, paired: bool = False, generalized: bool = False
) -> Tensor:
    """Computes the intersection over union of boxes, in at least fp32. Empty boxes give finite values and gradients.

    Args:
        first: [..., N, 4].
        second: [..., M, 4]. The leading dimensions broadcast.
        box_format: "cxcywh" or "xyxy". It has no default, because the wrong one would give plausible numbers.
        paired: Compare each box with the one at its own place, instead of with all. N and M then broadcast too.
        generalized: Give the GIoU, which also subtracts the share of the enclosing box that neither box covers.

    Returns:
        [..., N, M], or [..., N] if paired.
    """
    check_choice("box_format", box_format, BOX_FORMATS)
    for boxes in (first, second):
        if boxes.dim() < (1 if paired else 2) or boxes.shape[-1] != 4:
            raise ValueError(f"boxes must be [..., N, 4], got {tuple(boxes.shape)}")
    check_same_device(first=first, second=second)
    if not paired:
        # The many queries, which usually come first, lie along memory: that suits vectors, and the solver.
        first = first.unsqueeze(-3)
        second = second.unsqueeze(-2)
    iou, giou = iou_and_giou(_corners(first, box_format), _corners(second, box_format))
    result = giou if generalized else iou
    return result if paired else result.mT


def _corners(boxes: Tensor, box_format: str) -> Corners:
    boxes = at_least_fp32(boxes)
    return Corners.from_centres(boxes) if box_format == "cxcywh" else Corners(*boxes.unbind(-1))

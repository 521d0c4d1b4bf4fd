"""Anchor-to-target assignment by IoU, without the anchors x targets matrix."""

import triton
import triton.language as tl
from torch import Tensor

from fastdetr.reference.match_anchors import Inputs

from .boxes import load_coords
from .launching import ceil_div, contiguous

_ANCHORS = 512


@triton.jit(do_not_specialize=["anchors", "capacity"])
def match_anchors_kernel(
    Anchors: tl.tensor, Boxes: tl.tensor, Counts: tl.tensor, BestOfTarget: tl.tensor, Matches: tl.tensor,
    anchors: tl.tensor, capacity: tl.tensor, low: tl.tensor, high: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes BLOCK anchors over one image's targets. Without Matches it only raises each
    target's best IoU, which the second launch compares with. The arithmetic is torchvision's to the bit."""
    blocks = tl.cdiv(anchors, BLOCK)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    anchor = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = anchor < anchors
    a = load_coords(Anchors + anchor.to(tl.int64) * 4, inside)
    anchor_area = (a[2] - a[0]) * (a[3] - a[1])
    best, best_target = tl.full([BLOCK], -1.0, tl.float32), tl.zeros([BLOCK], tl.int32)
    best_of_a_target = tl.zeros([BLOCK], tl.int1)
    for target in range(tl.minimum(tl.load(Counts + image), capacity).to(tl.int32)):
        index = image * capacity + target
        b = load_coords(Boxes + index * 4, target < capacity)
        width = tl.maximum(tl.minimum(a[2], b[2]) - tl.maximum(a[0], b[0]), 0.0)
        height = tl.maximum(tl.minimum(a[3], b[3]) - tl.maximum(a[1], b[1]), 0.0)
        iou = tl.div_rn(width * height, (b[2] - b[0]) * (b[3] - b[1]) + anchor_area - width * height)
        if Matches is None:
            highest = tl.max(tl.where(inside, iou, 0.0))
            tl.atomic_max(BestOfTarget + index, highest, highest > 0, sem="relaxed")
        else:
            best_target = tl.where(iou > best, target, best_target)
            best = tl.maximum(best, iou)
            if BestOfTarget is not None:
                best_of_a_target |= iou == tl.load(BestOfTarget + index)
    if Matches is not None:
        match = tl.where(best_of_a_target | (best >= high), best_target, tl.where(best < low, -1, -2))
        tl.store(Matches + image * anchors + anchor, match, inside)


def forward(inputs: Inputs, matches: Tensor) -> None:
    """Fills each anchor's match."""
    images, anchors = matches.shape
    capacity = inputs.boxes.shape[1]
    tensors = contiguous(inputs.anchors, inputs.boxes, inputs.counts)
    best_of_target = inputs.boxes.new_zeros(images, capacity) if inputs.low_quality else None

    def launch(out: Tensor | None) -> None:
        match_anchors_kernel[(images * ceil_div(anchors, _ANCHORS),)](
            *tensors, best_of_target, out, anchors, capacity, inputs.low, inputs.high,
            BLOCK=_ANCHORS, enable_fp_fusion=False,
        )  # fmt: skip

    if inputs.low_quality:
        launch(None)
    launch(matches)

import torch
from torch import Tensor

BELOW_LOW, BETWEEN = -1, -2
_CPU_TARGETS_PER_STEP, _GPU_TARGETS_PER_STEP = 1, 32


def match_anchors(anchors: Tensor, boxes: Tensor, counts: Tensor, low: float, high: float, low_quality: bool) -> Tensor:
    corners = anchors.T.contiguous()[:, None]
    anchor_area = (corners[2:] - corners[:2]).prod(0)
    matches = counts.new_zeros(len(counts), len(anchors))
    step = _CPU_TARGETS_PER_STEP if anchors.is_cpu else _GPU_TARGETS_PER_STEP
    for image, count in enumerate(counts.tolist()):
        best = anchors.new_full(anchors.shape[:1], -1)
        closest_to_a_best = best.clone()
        for first in range(0, count if len(anchors) else 0, step):
            box = boxes[image, first : min(first + step, count)].T[..., None]
            overlap = torch.minimum(box[2:], corners[2:]).sub_(torch.maximum(box[:2], corners[:2])).clamp_(min=0)
            shared = overlap[0] * overlap[1]
            iou = shared.div_(((box[2:] - box[:2]).prod(0) + anchor_area).sub_(shared))
            highest, target = iou.max(0) if step > 1 else (iou[0], 0)
            better = (highest > best).nonzero()[:, 0]
            matches[image, better] = first + (target[better] if isinstance(target, Tensor) else target)
            torch.maximum(best, highest, out=best)
            if low_quality:
                torch.maximum(closest_to_a_best, (iou - iou.amax(1, keepdim=True)).amax(0), out=closest_to_a_best)
        kept = (best >= high) | (closest_to_a_best == 0)
        matches[image] = matches[image].where(kept, torch.where(best < low, BELOW_LOW, BETWEEN))
    return matches

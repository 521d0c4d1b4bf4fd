"""Drop-in methods for torchvision's RetinaNet and region proposal network, on the batched anchor ops."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection._utils import _box_loss

from fastdetr import ops
from fastdetr.reference.match_anchors import BELOW_LOW, BETWEEN
from fastdetr.structures.targets import Targets

TargetDicts = Sequence[Mapping[str, Tensor]]


def _matched(matcher: Any, anchors: Sequence[Tensor], targets: TargetDicts) -> tuple[Targets, Tensor]:
    """torchvision gives every image of a batch the same anchors."""
    padded = Targets.from_list(targets, capacity=max(1, *(len(target["labels"]) for target in targets)))
    thresholds = matcher.low_threshold, matcher.high_threshold
    return padded, ops.match_anchors(anchors[0], padded, *thresholds, low_quality=matcher.allow_low_quality_matches)


class FusedRetinaNetLoss:
    proposal_matcher: Any
    head: Any

    def compute_loss(
        self, targets: TargetDicts, head_outputs: Mapping[str, Tensor], anchors: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        padded, matches = _matched(self.proposal_matcher, anchors, targets)
        foreground = matches >= 0
        labels = padded.labels.gather(1, matches.clamp(min=0)).where(foreground, matches)
        share = 1 / (foreground.sum(1).clamp(min=1) * len(targets))
        classification = (ops.focal_loss(head_outputs["cls_logits"], labels) * share).sum()

        head = self.head.regression_head
        image, anchor = foreground.nonzero().unbind(1)
        counts = image.bincount(minlength=len(targets)).tolist()
        pairs = (
            anchors[0][anchor],
            padded.coords[image, matches[image, anchor]],
            head_outputs["bbox_regression"][image, anchor],
        )
        per_image = zip(*(part.split(counts) for part in pairs), strict=True)
        regression = torch.stack([_box_loss(head._loss_type, head.box_coder, *parts) for parts in per_image])
        return {"classification": classification, "bbox_regression": (regression * share).sum()}


class FusedAnchorAssignment:
    proposal_matcher: Any

    def assign_targets_to_anchors(
        self, anchors: Sequence[Tensor], targets: TargetDicts
    ) -> tuple[list[Tensor], list[Tensor]]:
        unlabelled = [
            {"boxes": t["boxes"], "labels": t["boxes"].new_zeros(len(t["boxes"]), dtype=torch.int64)} for t in targets
        ]
        padded, matches = _matched(self.proposal_matcher, anchors, unlabelled)
        labels = torch.where(matches == BELOW_LOW, 0.0, torch.where(matches == BETWEEN, -1.0, 1.0))
        return list(labels), list(padded.coords.gather(1, matches.clamp(min=0)[..., None].expand(-1, -1, 4)))

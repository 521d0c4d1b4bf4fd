"""Our anchor assignment and focal loss in torchvision's RetinaNet and region proposal network."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torchvision.models.detection import retinanet, rpn
from torchvision.ops import box_iou

from fastdetr.integrations.machinery.known_code import KnownCode
from fastdetr.integrations.machinery.replacement import Replacer, runs_fused
from fastdetr.integrations.machinery.swapping import CannotPatch, mix_in, trial_copy
from fastdetr.losses.anchors import FusedAnchorAssignment, FusedRetinaNetLoss

_MATCHER = KnownCode("torchvision/matcher", ["__call__"])
_PROPOSALS = KnownCode("torchvision/region proposal network", ["assign_targets_to_anchors"])
_RETINANET = KnownCode("torchvision/RetinaNet", ["compute_loss"])
_HEAD = KnownCode("torchvision/RetinaNet head", ["compute_loss"])
_CLASS_HEAD = KnownCode("torchvision/RetinaNet classification head", ["compute_loss"])
_BOX_HEAD = KnownCode("torchvision/RetinaNet regression head", ["compute_loss"])


class RetinaNetLoss:
    """Runs our loss while the model's own is torchvision's."""

    def compute_loss(self: Any, *arguments: Any, **options: Any) -> Any:
        """Takes the host's arguments, and returns its result."""
        if runs_fused(self, lambda: _later_edit(self)):
            return FusedRetinaNetLoss.compute_loss(self, *arguments, **options)
        return super().compute_loss(*arguments, **options)  # type: ignore[misc]


class AnchorAssignment:
    """Runs our assignment while the network's own is torchvision's."""

    def assign_targets_to_anchors(self: Any, *arguments: Any, **options: Any) -> Any:
        """Takes the host's arguments, and returns its result."""
        if runs_fused(self, lambda: _later_edit(self)):
            return FusedAnchorAssignment.assign_targets_to_anchors(self, *arguments, **options)
        return super().assign_targets_to_anchors(*arguments, **options)  # type: ignore[misc]


def _replaced_code(module: Any) -> list[tuple[KnownCode, Any]]:
    """Everything that our version stands in for, with the module or class that has it."""
    matcher = _MATCHER, type(module.proposal_matcher)
    if isinstance(module, rpn.RegionProposalNetwork):
        return [(_PROPOSALS, module), matcher]
    class_head = getattr(module.head, "classification_head", module.head)
    box_head = getattr(module.head, "regression_head", module.head)
    return [(_RETINANET, module), matcher, (_HEAD, module.head), (_CLASS_HEAD, class_head), (_BOX_HEAD, box_head)]


def _later_edit(module: Any) -> str | None:
    if getattr(module, "box_similarity", box_iou) is not box_iou:
        return "its box_similarity has been replaced"
    if "set_low_quality_matches_" in vars(module.proposal_matcher):
        return "its matcher's set_low_quality_matches_ has been replaced"
    for known, owner in _replaced_code(module):
        if isinstance(owner, nn.Module) and owner is not module and "compute_loss" in vars(owner):
            return f"the compute_loss of its {type(owner).__name__} has been replaced"
        edit = known.later_edit(owner)
        if edit:
            return edit
    return None


def _try_out(module: Any) -> None:
    """Compares a detector from a new release of torchvision with our version."""
    with trial_copy(module) as probe:
        corners = 20 * torch.rand(50, 2)
        anchors = [torch.cat([corners, corners + 20], 1)] * 2
        targets = [{"boxes": anchors[0][:count] + 3, "labels": torch.zeros(count).long()} for count in (3, 0)]
        ours: Callable[..., Any]
        if isinstance(probe, rpn.RegionProposalNetwork):
            arguments: tuple[Any, ...] = anchors, targets
            ours = FusedAnchorAssignment.assign_targets_to_anchors
            expected = probe.assign_targets_to_anchors(*arguments)
        else:
            outputs = {"cls_logits": torch.randn(2, 50, 3), "bbox_regression": torch.randn(2, 50, 4)}
            arguments = targets, outputs, anchors
            ours = FusedRetinaNetLoss.compute_loss
            expected = probe.compute_loss(*arguments)
        torch.testing.assert_close(ours(probe, *arguments), expected, atol=1e-4, rtol=1e-4)


def replace_anchor_loss(module: nn.Module) -> str | None:
    """For RetinaNet, and for the region proposal network of Faster and Mask R-CNN."""
    if not isinstance(module, retinanet.RetinaNet | rpn.RegionProposalNetwork):
        return None
    trial = functools.cache(lambda: _try_out(module))
    for known, owner in _replaced_code(module):
        known.require(owner, trial)
    edit = _later_edit(module)
    if edit:
        raise CannotPatch(edit)
    if isinstance(module, rpn.RegionProposalNetwork):
        mix_in(module, AnchorAssignment)
        return "batched anchor assignment"
    mix_in(module, RetinaNetLoss)
    return "batched anchor assignment and fused focal loss"


REPLACERS: list[Replacer] = [Replacer("loss", replace_anchor_loss)]

from typing import Any

from torchvision.models.detection import _utils, retinanet, rpn
from torchvision.ops import box_iou

from fastdetr.integrations.machinery.replacement import Replacer
from fastdetr.integrations.machinery.swapping import CannotPatch, mix_in
from fastdetr.losses.anchors import FusedAnchorAssignment, FusedRetinaNetLoss


def _require_stock(*methods: tuple[Any, type, str]) -> None:
    for owner, kind, name in methods:
        if getattr(getattr(owner, name), "__func__", None) is not getattr(kind, name):
            raise CannotPatch(f"its {type(owner).__name__}.{name} is not torchvision's")


def replace_anchor_loss(module: Any) -> str | None:
    if not isinstance(module, retinanet.RetinaNet | rpn.RegionProposalNetwork):
        return None
    if type(module.proposal_matcher) is not _utils.Matcher or getattr(module, "box_similarity", box_iou) is not box_iou:
        raise CannotPatch("it matches anchors in a way of its own")
    if isinstance(module, rpn.RegionProposalNetwork):
        _require_stock((module, rpn.RegionProposalNetwork, "assign_targets_to_anchors"))
        mix_in(module, FusedAnchorAssignment)
        return "batched anchor assignment"
    _require_stock(
        (module, retinanet.RetinaNet, "compute_loss"),
        (module.head, retinanet.RetinaNetHead, "compute_loss"),
        (module.head.classification_head, retinanet.RetinaNetClassificationHead, "compute_loss"),
        (module.head.regression_head, retinanet.RetinaNetRegressionHead, "compute_loss"),
    )
    mix_in(module, FusedRetinaNetLoss)
    return "batched anchor assignment and fused focal loss"


REPLACERS: list[Replacer] = [Replacer("loss", replace_anchor_loss)]

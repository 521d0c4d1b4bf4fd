"""The criterion of the rfdetr package, for detection."""

from typing import Any

from torch import Tensor

from fastdetr.integrations.criteria.adapters import CriterionAdapter
from fastdetr.integrations.machinery.known_code import KnownCode
from fastdetr.integrations.machinery.replacement import child_edit
from fastdetr.losses.core import LossCore, mean_num_boxes
from fastdetr.losses.layers import Layer
from fastdetr.losses.matcher import HungarianMatcher, Outputs
from fastdetr.losses.scored import Losses, LossNames, named_losses
from fastdetr.reference.class_loss import ClassLoss
from fastdetr.structures.targets import TargetDicts, packed

# The matcher keeps its class, since rfdetr's own code takes a slower route with any other.
KNOWN_MATCHER = KnownCode("rfdetr/matcher", entries=("forward", "_match_many"))


class RfDetrCriterion(CriterionAdapter):
    """rfdetr's criterion."""

    known = KnownCode("rfdetr/criterion")
    known_losses = ("labels", "boxes", "cardinality")

    def matcher_obstacle(self: Any) -> str | None:
        return child_edit("matcher", self.matcher, KNOWN_MATCHER)

    def cannot_fuse(self: Any, outputs: Any = None, targets: TargetDicts = (), num_boxes: Any = None) -> str | None:
        if not self.ia_bce_loss and (self.use_varifocal_loss or self.use_position_supervised_loss):
            return "its class loss is neither the IoU-aware one nor the focal one"
        if targets and any(name in targets[0] for name in ("valid", "masks", "keypoints")):
            return "its targets are padded, or have masks or keypoints"
        return CriterionAdapter.cannot_fuse(self, outputs, targets)

    def fused_forward(
        self: Any, outputs: Outputs, targets: TargetDicts, num_boxes: Tensor | float | None = None
    ) -> Losses:
        sources = {"": outputs} | {f"_{index}": aux for index, aux in enumerate(outputs.get("aux_outputs", ()))}
        if "enc_outputs" in outputs:
            sources["_enc"] = outputs["enc_outputs"]
        layers = [Layer(suffix, source["pred_logits"], source["pred_boxes"]) for suffix, source in sources.items()]
        logits = outputs["pred_logits"]
        padded = packed(targets, logits.device, logits.shape[-1], "boxes")
        groups = self.group_detr if self.training else 1
        if num_boxes is None:
            num_boxes = mean_num_boxes(padded.counts, 1 if self.sum_group_losses else groups)
        theirs = self.matcher
        weights = theirs.cost_class, theirs.cost_bbox, theirs.cost_giou
        matcher = HungarianMatcher(*weights, class_cost="focal", groups=groups, alpha=theirs.focal_alpha)
        core = LossCore(matcher, ClassLoss.named("iou_bce" if self.ia_bce_loss else "focal", self.focal_alpha))
        return named_losses(core.score(layers, padded, num_boxes), LossNames.of(self.losses))


CRITERIA = (RfDetrCriterion,)

"""The matchers and criteria of the DETR, Deformable DETR and DINO repositories, and of the forks that kept them."""

from collections.abc import Sequence
from typing import Any

from fastdetr.integrations.criteria.adapters import CriterionAdapter, MatcherAdapter
from fastdetr.integrations.machinery.known_code import KnownCode
from fastdetr.losses.core import LossCore, mean_num_boxes
from fastdetr.losses.logging_values import centre_and_size_l1, last_class_cardinality_error
from fastdetr.losses.matcher import HungarianMatcher, Outputs
from fastdetr.losses.outputs import find_layers
from fastdetr.losses.scored import Losses, LossNames, ScoredStack, named_losses
from fastdetr.reference.class_loss import ClassLoss
from fastdetr.structures.targets import TargetDicts, counts_of, packed

DINO_IOU_EPS = 1e-6


class DetrMatcher(MatcherAdapter):
    """DETR's matcher."""

    known = KnownCode("detr/DETR matcher")

    def ours(self: Any) -> HungarianMatcher:
        return HungarianMatcher(self.cost_class, self.cost_bbox, self.cost_giou)

    def cannot_fuse(self, *arguments: Any, **options: Any) -> str | None:
        return super().cannot_fuse() if getattr(self, "key", "boxes") == "boxes" else "it does not match boxes"


class DeformableMatcher(MatcherAdapter):
    """Deformable DETR's matcher."""

    known = KnownCode("detr/Deformable DETR matcher")

    def ours(self: Any) -> HungarianMatcher:
        return HungarianMatcher(self.cost_class, self.cost_bbox, self.cost_giou, class_cost="focal")


class DinoMatcher(MatcherAdapter):
    """DINO's matcher."""

    known = KnownCode("detr/DINO matcher")

    def ours(self: Any) -> HungarianMatcher:
        weights = self.cost_class, self.cost_bbox, self.cost_giou
        return HungarianMatcher(*weights, class_cost="focal", alpha=self.focal_alpha, iou_eps=DINO_IOU_EPS)


class DetrCriterion(CriterionAdapter):
    """DETR's criterion. Its mask losses stay its own, on our pairs."""

    known = KnownCode("detr/DETR criterion")
    known_losses: Sequence[str] = ("labels", "boxes", "cardinality", "masks")
    scored_outputs: Sequence[str] = ("aux_outputs",)

    def core(self: Any) -> LossCore:
        """Returns the loss core with the host's present settings."""
        return LossCore(self.matcher.ours(), ClassLoss.named("cross_entropy"), self.empty_weight)

    def named(self: Any, stacks: Sequence[ScoredStack]) -> Losses:
        """Returns the values under the host's keys."""
        return named_losses(stacks, LossNames.of(self.losses))

    def fused_forward(self: Any, outputs: Outputs, targets: TargetDicts) -> Losses:
        padded = packed(targets, outputs["pred_logits"].device, self.num_classes, "boxes")
        scored = {name: outputs.get(name) for name in ("pred_logits", "pred_boxes", *self.scored_outputs)}
        num_boxes = mean_num_boxes(padded.counts)
        stacks = self.core().score([layer for layer, _ in find_layers(scored, padded)], padded, num_boxes)
        losses = self.named(stacks)
        if "masks" in self.losses:
            losses |= self.loss_masks(outputs, targets, stacks[0].index_pairs(0, counts_of(targets)), num_boxes)
        return losses


class DeformableCriterion(DetrCriterion):
    """Deformable DETR's criterion, with one stage or two."""

    known = KnownCode("detr/Deformable DETR criterion")
    scored_outputs: Sequence[str] = ("aux_outputs", "enc_outputs")
    iou_eps = 0.0

    def core(self: Any) -> LossCore:
        return LossCore(self.matcher.ours(), ClassLoss.named("focal", self.focal_alpha), iou_eps=self.iou_eps)

    def cannot_fuse(self: Any, *arguments: Any, **options: Any) -> str | None:
        obstacle = CriterionAdapter.cannot_fuse(self, *arguments, **options)
        if obstacle or 0 <= self.focal_alpha <= 1:
            return obstacle
        return f"its focal_alpha is {self.focal_alpha}"

    def named(self: Any, stacks: Sequence[ScoredStack]) -> Losses:
        losses = named_losses(stacks, LossNames.of(self.losses)._replace(cardinality_error=None))
        if "cardinality" in self.losses:
            for stack in stacks:
                losses |= stack.by_layer("cardinality_error", last_class_cardinality_error(stack))
        return losses


class DinoCriterion(DeformableCriterion):
    """DINO's criterion."""

    known = KnownCode("detr/DINO criterion")
    known_losses = ("labels", "boxes", "cardinality")
    scored_outputs = ("aux_outputs", "interm_outputs", "enc_outputs", "dn_meta")
    iou_eps = DINO_IOU_EPS
    _DENOISING_KEYS = ("loss_bbox", "loss_giou", "loss_ce", "loss_xy", "loss_hw", "cardinality_error")

    def cannot_fuse(self, outputs: Any = None, targets: TargetDicts = (), return_indices: bool = False) -> str | None:
        return "it was asked for its pairs" if return_indices else super().cannot_fuse(outputs, targets)

    def named(self: Any, stacks: Sequence[ScoredStack]) -> Losses:
        losses = DeformableCriterion.named(self, stacks)
        if "boxes" in self.losses:
            for stack in stacks:
                centres, sizes = centre_and_size_l1(stack)
                losses |= stack.by_layer("loss_xy", centres) | stack.by_layer("loss_hw", sizes)
        return losses

    def fused_forward(self: Any, outputs: Outputs, targets: TargetDicts, return_indices: bool = False) -> Losses:
        meta = outputs["dn_meta"] if self.training else None
        losses = DetrCriterion.fused_forward(self, {**outputs, "dn_meta": meta}, targets)
        if "loss_ce_dn" in losses:
            return losses
        suffixes = ["_dn", *[f"_dn_{index}" for index in range(len(outputs.get("aux_outputs", ())))]]
        keys = [name + suffix for suffix in suffixes for name in self._DENOISING_KEYS]
        return losses | dict(zip(keys, losses["loss_ce"].new_zeros(len(keys)).unbind(), strict=True))


MATCHERS = (DetrMatcher, DeformableMatcher, DinoMatcher)
CRITERIA = (DetrCriterion, DeformableCriterion, DinoCriterion)

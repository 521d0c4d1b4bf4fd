"""The matchers and criteria of the RT-DETR, D-FINE and DEIM repositories. They return their losses weighted."""

from collections.abc import Sequence
from typing import Any

import torch

from fastdetr.integrations.criteria.adapters import CriterionAdapter, MatcherAdapter
from fastdetr.integrations.machinery.known_code import KnownCode
from fastdetr.losses.core import LossCore, mean_num_boxes
from fastdetr.losses.matcher import HungarianMatcher, Outputs
from fastdetr.losses.outputs import denoising_layers, find_layers, localisation_of
from fastdetr.losses.scored import NAMED_CLASS_LOSSES, Losses, LossNames, named_losses
from fastdetr.reference.class_loss import ClassLoss
from fastdetr.structures.results import Indices
from fastdetr.structures.targets import TargetDicts, packed


class RtDetrMatcher(MatcherAdapter):
    """The first RT-DETR's matcher."""

    known = KnownCode("rt_detr/RT-DETR matcher")

    def ours(self: Any) -> HungarianMatcher:
        weights = self.cost_class, self.cost_bbox, self.cost_giou
        return HungarianMatcher(*weights, class_cost="focal", alpha=self.alpha, gamma=self.gamma)

    def cannot_fuse(self: Any, *arguments: Any, **options: Any) -> str | None:
        if not self.use_focal_loss:
            return "without use_focal_loss it takes a softmax with no no-object class"
        if any(arguments[2:]) or any(options.get(name) for name in options if name not in ("outputs", "targets")):
            return "it was asked for several matches per target"
        return MatcherAdapter.cannot_fuse(self)


class RtDetrV2Matcher(RtDetrMatcher):
    """The matcher of RT-DETRv2, D-FINE and DEIM, which puts its pairs in a dict."""

    known = KnownCode("rt_detr/RT-DETRv2 matcher")

    def fused_forward(self, outputs: Outputs, targets: TargetDicts, return_topk: bool = False) -> dict[str, Indices]:
        indices = super().fused_forward(outputs, targets)
        # On the host, like theirs: D-FINE's own union matching reads the pairs one by one.
        on_host = torch.cat([torch.stack(pairs) for pairs in indices], 1).cpu()
        per_image = on_host.split([len(queries) for queries, _ in indices], 1)
        return {"indices": [(queries, matched) for queries, matched in per_image]}


class RtDetrCriterion(CriterionAdapter):
    """The first RT-DETR's criterion, whose model lists the encoder's proposals among the `aux_outputs`."""

    known = KnownCode("rt_detr/RT-DETR criterion")
    known_losses: Sequence[str] = ("vfl", "focal", "boxes")
    scored_outputs: Sequence[str] = ("aux_outputs", "dn_aux_outputs", "dn_meta")

    def class_loss(self: Any) -> ClassLoss:
        """Returns the class loss with the host's present settings."""
        name = next(NAMED_CLASS_LOSSES[name] for name in self.losses if name in NAMED_CLASS_LOSSES)
        return ClassLoss.named(name, self.mal_alpha if name == "mal" else self.alpha, self.gamma)

    def core(self: Any, outputs: Outputs) -> LossCore:
        """Returns the loss core with the host's present settings."""
        return LossCore(self.matcher.ours(), self.class_loss())

    def fused_forward(self: Any, outputs: Outputs, targets: TargetDicts, **unused: Any) -> Losses:
        padded = packed(targets, outputs["pred_logits"].device, self.num_classes, "boxes")
        scored = {name: outputs.get(name) for name in ("pred_logits", "pred_boxes", *self.scored_outputs)}
        layers = [layer for layer, _ in find_layers(scored, padded, aux_prefix="aux_")]
        stacks = self.core(outputs).score(layers, padded, mean_num_boxes(padded.counts))
        return named_losses(stacks, LossNames.of(self.losses).only(self.weight_dict), self.weight_dict)


class RtDetrV2Criterion(RtDetrCriterion):
    """RT-DETRv2's criterion."""

    known = KnownCode("rt_detr/RT-DETRv2 criterion")
    scored_outputs: Sequence[str] = (*RtDetrCriterion.scored_outputs, "enc_aux_outputs", "enc_meta")

    def cannot_fuse(self: Any, *arguments: Any, **options: Any) -> str | None:
        if self.boxes_weight_format is not None or self.share_matched_indices:
            return "it has boxes_weight_format or share_matched_indices set"
        return CriterionAdapter.cannot_fuse(self, *arguments, **options)


class DFineCriterion(RtDetrV2Criterion):
    """D-FINE's criterion. The host turns a NaN loss into zero, though its gradients stay NaN; here it stays NaN."""

    known = KnownCode("rt_detr/D-FINE criterion")
    known_losses = ("vfl", "mal", "focal", "boxes", "local")
    scored_outputs = (
        *("aux_outputs", "pre_outputs", "enc_aux_outputs", "enc_meta", "dn_outputs", "dn_pre_outputs", "dn_meta"),
        *("pred_corners", "ref_points"),
    )

    def core(self: Any, outputs: Outputs) -> LossCore:
        return LossCore(
            matcher=self.matcher.ours(),
            class_loss=self.class_loss(),
            localisation=localisation_of(outputs) if "local" in self.losses else None,
            union_matching=self.matches_on_union(),
        )

    def matches_on_union(self) -> bool:
        """Whether the box losses take the union of all layers' pairs."""
        return True

    def fused_forward(self: Any, outputs: Outputs, targets: TargetDicts, **unused: Any) -> Losses:
        """A batch without targets has empty denoising layers, whose losses are zero."""
        losses = RtDetrCriterion.fused_forward(self, outputs, targets)
        names = LossNames.of(self.losses).only(self.weight_dict)
        for suffix, source in denoising_layers(outputs):
            if source["pred_logits"].shape[1] == 0:
                own_names = names if "pred_corners" in source else names._replace(fgl=None, ddf=None)
                zero = source["pred_logits"].sum(dtype=torch.float32)
                losses |= {name + suffix: zero.clone() for name in own_names if name}
        return losses


class DeimCriterion(DFineCriterion):
    """DEIM's criterion."""

    known = KnownCode("rt_detr/DEIM criterion")

    def matches_on_union(self: Any) -> bool:
        return self.use_uni_set

    def fused_forward(self, outputs: Outputs, targets: TargetDicts, **unused: Any) -> Losses:
        """The host has no DDF for a layer that equals its teacher. Only the last is known to, without a wait."""
        losses = super().fused_forward(outputs, targets)
        losses.pop(f"loss_ddf_dn_{len(outputs.get('dn_outputs', ())) - 1}", None)
        return losses


MATCHERS = (RtDetrMatcher, RtDetrV2Matcher)
CRITERIA = (RtDetrCriterion, RtDetrV2Criterion, DFineCriterion, DeimCriterion)

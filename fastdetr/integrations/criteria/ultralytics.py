"""The loss of ultralytics' RT-DETR."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastdetr.integrations.criteria.adapters import adapt, learned_targets
from fastdetr.integrations.machinery.known_code import KnownCode
from fastdetr.integrations.machinery.replacement import Replacement, child_edit
from fastdetr.losses.core import LossCore
from fastdetr.losses.layers import Layer
from fastdetr.losses.matcher import HungarianMatcher
from fastdetr.losses.outputs import denoising_pairs
from fastdetr.losses.scalars import separate_scalars, weight_vector
from fastdetr.losses.scored import Losses
from fastdetr.reference.class_loss import ClassLoss
from fastdetr.structures.targets import Targets, packed

IOU_EPS = 1e-7
TERMS = ("class", "bbox", "giou")
KNOWN_CHILDREN = {name: KnownCode(f"ultralytics/{name}") for name in ("matcher", "fl", "vfl")}


class UltralyticsCriterion(Replacement):
    """RTDETRDetectionLoss. It sums the earlier layers' losses under one key, and divides by the number of pairs."""

    known = KnownCode("ultralytics/criterion")

    def cannot_fuse(self: Any, preds: Any = None, batch: Any = None, *arguments: Any, **options: Any) -> str | None:
        if not (self.fl and self.vfl and self.aux_loss and self.matcher.use_fl) or self.use_uni_match:
            return "its options are not those of RT-DETR"
        edits = [child_edit(name, getattr(self, name), known) for name, known in KNOWN_CHILDREN.items()]
        targets = [] if batch is None else [{"boxes": batch["bboxes"]}]
        return next(filter(None, edits), None) or learned_targets(targets)

    def fused_forward(
        self: Any,
        preds: tuple[Tensor, Tensor],
        batch: Mapping[str, Any],
        dn_bboxes: Tensor | None = None,
        dn_scores: Tensor | None = None,
        dn_meta: Mapping[str, Any] | None = None,
    ) -> Losses:
        boxes, logits = preds
        counts = batch["gt_groups"]
        targets = self._targets(batch["cls"], batch["bboxes"], counts)
        core = self._core(has_targets=sum(counts) > 0)
        pairs = sum(min(count, logits.shape[2]) for count in counts)
        losses = self._score(core, boxes, logits, targets, None, pairs, "")
        if dn_meta is None or dn_scores is None:
            zeros = logits.new_zeros(len(losses), dtype=torch.float32).unbind()
            return losses | {f"{name}_dn": zero for name, zero in zip(losses, zeros, strict=True)}

        dn_counts = [len(chosen) for chosen in dn_meta["dn_gt_idx"]]
        if dn_counts != list(counts):  # a crowded image denoises only some of its targets
            chosen = torch.cat(dn_meta["dn_gt_idx"]).to(logits.device, non_blocking=True)
            targets = self._targets(batch["cls"][chosen], batch["bboxes"][chosen], dn_counts)
        meta = {"dn_num_group": dn_meta["dn_num_group"], "dn_positive_idx": dn_meta["dn_pos_idx"]}
        given_pairs = denoising_pairs(meta, targets, dn_scores.shape[2])
        return losses | self._score(core, dn_bboxes, dn_scores, targets, given_pairs, sum(dn_counts), "_dn")

    def _targets(self: Any, labels: Tensor, boxes: Tensor, counts: Sequence[int]) -> Targets:
        per_image = zip(labels.split(counts), boxes.split(counts), strict=True)
        dicts = [{"labels": own_labels, "boxes": own_boxes} for own_labels, own_boxes in per_image]
        return packed(dicts, boxes.device, self.nc, "boxes")

    def _core(self: Any, has_targets: bool) -> LossCore:
        theirs = self.matcher
        weights = [theirs.cost_gain[term] for term in TERMS]
        matcher = HungarianMatcher(
            *weights, class_cost="focal", alpha=theirs.alpha, gamma=theirs.gamma, iou_eps=IOU_EPS
        )
        if has_targets:
            class_loss = ClassLoss.named("varifocal_undetached", self.vfl.alpha, self.vfl.gamma)
        else:
            class_loss = ClassLoss.named("focal", float(self.fl.alpha), self.fl.gamma)
        return LossCore(matcher, class_loss, iou_eps=IOU_EPS)

    def _score(
        self: Any,
        core: LossCore,
        boxes: Tensor,
        logits: Tensor,
        targets: Targets,
        given_pairs: Tensor | None,
        pairs: int,
        suffix: str,
    ) -> Losses:
        layers = [Layer("", *layer, given_pairs) for layer in zip(logits.unbind(), boxes.unbind(), strict=True)]
        gains = weight_vector([self.loss_gain[term] for term in TERMS], logits.device)
        terms = core.score_stack(layers, targets, max(pairs, 1)).loss.terms.T * gains
        last_and_earlier = torch.stack([terms[-1], terms[:-1].sum(0)])
        keys = [f"loss_{term}{layer}{suffix}" for layer in ("", "_aux") for term in TERMS]
        return dict(zip(keys, separate_scalars(last_and_earlier), strict=True))


def _adapt_criterion(criterion: nn.Module) -> None:
    for name, known in KNOWN_CHILDREN.items():
        if getattr(criterion, name, None) is not None:
            known.require(getattr(criterion, name))
    adapt(criterion, [UltralyticsCriterion])


def replace_criterion(module: nn.Module) -> str | None:
    """For the loss, or for a model that would build it on its first step."""
    criterion: Any = module
    if any(base.__name__ == "RTDETRDetectionModel" for base in type(module).__mro__):
        if getattr(module, "criterion", None) is not None:
            return None
        criterion = module.init_criterion()  # type: ignore[operator]
        _adapt_criterion(criterion)
        module.criterion = criterion
    elif hasattr(module, "loss_gain") and hasattr(module, "get_dn_match_indices"):
        _adapt_criterion(module)
    else:
        return None
    return "batched exact matcher and fused loss"

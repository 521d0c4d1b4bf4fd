"""transformers' detection losses. Its own functions still unpack the model's outputs and weight the
terms; the criterion that they build is swapped for one that does all layers at once."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdetr import ops
from fastdetr.integrations.swapping import Left, with_globals
from fastdetr.losses.criterion import mean_num_boxes, paired_targets
from fastdetr.losses.matched_loss import matched_loss
from fastdetr.losses.matcher import HungarianMatcher, Indices, index_pairs, packed
from fastdetr.losses.stacking import scalars, stacked
from fastdetr.reference.class_loss import ClassLoss
from fastdetr.runtime.constants import constant
from fastdetr.structures.results import Assignment
from fastdetr.structures.targets import Targets

Layers = dict[str, dict[str, Tensor]]  # by the suffix of their keys


class _Criterion:
    """Mixed into their criterion class, whose attributes and other losses it uses."""

    names = ("loss_ce", "loss_bbox", "loss_giou")
    matcher: Any
    losses: list[str]
    num_classes: int
    get_loss: Any

    def our_matcher(self) -> HungarianMatcher:
        theirs = self.matcher
        class_cost = "softmax" if type(theirs).__name__ == "HungarianMatcher" else "focal"
        return HungarianMatcher(theirs.class_cost, theirs.bbox_cost, theirs.giou_cost, class_cost=class_cost)

    def class_loss(self) -> ClassLoss:
        return ClassLoss.named("cross_entropy")

    def num_boxes(self, counts: Tensor) -> Tensor | None:
        """Under accelerate they average over ranks and then divide again; that stays."""
        from transformers.loss import loss_for_object_detection as theirs

        if not theirs.is_accelerate_available() or not theirs.PartialState._shared_state:
            return None
        return (theirs.reduce(counts.sum(dtype=torch.float32)) / theirs.PartialState().num_processes).clamp(min=1)

    def layers(self, outputs: Any) -> Layers:
        encoder = {"_enc": outputs["enc_outputs"]} if "enc_outputs" in outputs else {}
        return {
            **{f"_{index}": layer for index, layer in enumerate(outputs.get("auxiliary_outputs", ()))},
            "": outputs,
            **encoder,
        }

    def forward(self, outputs: Any, targets: Any) -> dict[str, Tensor]:
        renamed = [{"labels": target["class_labels"], "boxes": target["boxes"]} for target in targets]
        padded = packed(renamed, outputs["logits"].device, self.num_classes, "boxes")
        layers, num_boxes = self.layers(outputs), self.num_boxes(padded.counts)
        losses: dict[str, Tensor] = {}
        for shape in dict.fromkeys(layer["logits"].shape for layer in layers.values()):
            alike = {suffix: layer for suffix, layer in layers.items() if layer["logits"].shape == shape}
            losses |= self.score(alike, targets, padded, num_boxes)
        if "dn_auxiliary_outputs" in outputs:
            losses |= self.denoising(outputs, targets, renamed)  # type: ignore[attr-defined]
        return losses

    def score(
        self, layers: Layers, targets: Any, padded: Targets, num_boxes: Any, given: tuple[Tensor, Indices] | None = None
    ) -> dict[str, Tensor]:
        logits, boxes = (stacked([layer[name] for layer in layers.values()]) for name in ("logits", "pred_boxes"))
        kind, class_weight = self.class_loss(), getattr(self, "empty_weight", None)
        if given:
            chosen = given[0].expand(len(layers), -1, -1)
            result = ops.set_loss(logits, boxes, padded, chosen, num_boxes=num_boxes, **kind.options())
        else:
            matcher = self.our_matcher()
            result, (chosen, status) = matched_loss(
                matcher, logits, boxes, padded, "boxes", kind, class_weight, num_boxes
            )
        indices = given[1] if given else []
        weights = getattr(self, "weight_dict", None)
        terms = (
            result.terms * constant(tuple(weights[name] for name in self.names), logits.device)[:, None]
            if weights
            else result.terms
        )
        values, cardinalities = scalars(terms), result.cardinality_error.unbind()
        losses: dict[str, Tensor] = {}
        for place, (suffix, layer) in enumerate(layers.items()):
            losses |= {name + suffix: values[row * len(layers) + place] for row, name in enumerate(self.names)}
            if "cardinality" in self.losses:
                losses["cardinality_error" + suffix] = cardinalities[place]
            for name in self.their_losses(layer):
                counts = [len(target["class_labels"]) for target in targets]
                if not given:
                    indices = index_pairs(Assignment(chosen[place], status[place]), counts, logits.shape[2])
                own = self.get_loss(
                    name, layer, targets, indices, max(1, sum(counts)) if num_boxes is None else num_boxes
                )
                losses |= {key + suffix: value * weights[key] if weights else value for key, value in own.items()}
        return losses

    def their_losses(self, layer: Any) -> Sequence[str]:
        return [
            name
            for name, needs in (("masks", "pred_masks"), ("local", "pred_corners"))
            if name in self.losses and needs in layer
        ]


class _Deformable(_Criterion):
    def class_loss(self: Any) -> ClassLoss:
        return ClassLoss.named("focal", self.focal_alpha)


class _LightWeight(_Criterion):
    def class_loss(self: Any) -> ClassLoss:
        return ClassLoss.named("iou_bce", self.focal_alpha)

    def our_matcher(self: Any) -> HungarianMatcher:
        matcher = _Criterion.our_matcher(self)
        matcher.groups = self.group_detr if self.training else 1
        return matcher

    def num_boxes(self, counts: Tensor) -> Tensor:
        return mean_num_boxes(counts, self.our_matcher().groups)


class _RealTime(_Criterion):
    names = ("loss_vfl", "loss_bbox", "loss_giou")

    def our_matcher(self) -> HungarianMatcher:
        theirs = self.matcher
        options = {"class_cost": "focal", "alpha": theirs.alpha, "gamma": theirs.gamma}
        return HungarianMatcher(theirs.class_cost, theirs.bbox_cost, theirs.giou_cost, **options)

    def class_loss(self: Any) -> ClassLoss:
        return ClassLoss.named("varifocal", self.alpha, self.gamma)

    def num_boxes(self, counts: Tensor) -> None:
        return None  # they never average it over ranks

    def layers(self, outputs: Any) -> Layers:
        return {
            "": outputs,
            **{f"_aux_{index}": layer for index, layer in enumerate(outputs.get("auxiliary_outputs", ()))},
        }

    def denoising(self: Any, outputs: Any, targets: Any, renamed: Any) -> dict[str, Tensor]:
        meta = outputs["denoising_meta_values"]
        indices = self.get_cdn_matched_indices(meta, targets)
        repeated, queries = paired_targets(renamed, indices, outputs["logits"].device)
        layers = {f"_dn_{index}": layer for index, layer in enumerate(outputs["dn_auxiliary_outputs"])}
        num_boxes = max(1, sum(len(target["labels"]) for target in renamed)) * meta["dn_num_group"]
        return self.score(layers, targets, repeated, num_boxes, (queries, indices))


# By their loss function's name: the criterion class that it builds, and our mixin for that.
_CRITERIA: dict[str, tuple[str, type]] = {
    "ForObjectDetectionLoss": ("ImageLoss", _Criterion),
    "ForSegmentationLoss": ("ImageLoss", _Criterion),
    "DeformableDetrForObjectDetectionLoss": ("DeformableDetrImageLoss", _Deformable),
    "LwDetrForObjectDetectionLoss": ("LwDetrImageLoss", _LightWeight),
    "RTDetrForObjectDetectionLoss": ("RTDetrLoss", _RealTime),
    "DFineForObjectDetectionLoss": ("DFineLoss", _RealTime),
}


@functools.cache
def _fused(function: Any) -> Any:
    name, mixin = _CRITERIA[function.__name__]
    if name not in function.__globals__:
        raise Left(f"{function.__name__} does not use {name} in this version")
    return with_globals(function, **{name: type(name, (mixin, function.__globals__[name]), {})})


class FusedLoss:
    def __init__(self, function: Any) -> None:
        _fused(function)
        self.function = function

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return _fused(self.function)(*arguments, **options)


def replace_loss(module: Any) -> str | None:
    is_detector = any(
        base.__name__.endswith(("ForObjectDetection", "ForSegmentation")) for base in type(module).__mro__
    )
    if not is_detector or not hasattr(type(module), "loss_function"):
        return None
    function = module.loss_function
    if not isinstance(function, FusedLoss):
        if (
            not getattr(function, "__module__", "").startswith("transformers.loss.")
            or function.__name__ not in _CRITERIA
        ):
            raise Left(
                f"its loss function, {getattr(function, '__name__', function)}, is not one whose formula we have"
            )
        if not getattr(module.config, "use_focal_loss", True):
            raise Left("without use_focal_loss its matcher takes a softmax with no no-object class")
        module.loss_function = FusedLoss(function)
    return "batched exact matcher and fused loss"

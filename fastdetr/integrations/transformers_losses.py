"""transformers' detection losses. Its own functions still unpack the model's outputs and weight the
terms; the criterion that they build is swapped for one that does all layers at once."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdetr.integrations.machinery.rebinding import Rebound
from fastdetr.integrations.machinery.replacement import Replacer
from fastdetr.integrations.machinery.swapping import CannotPatch
from fastdetr.losses.core import Layer, LossCore, LossNames, mean_num_boxes
from fastdetr.losses.matcher import HungarianMatcher
from fastdetr.losses.outputs import denoising_pairs
from fastdetr.reference.class_loss import ClassLoss
from fastdetr.structures.targets import counts_of, packed

Layers = dict[str, dict[str, Tensor]]  # by the suffix of their keys


class _Criterion:
    """Mixed into their criterion class, whose attributes and other losses it uses."""

    names = LossNames()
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
        sources = self.layers(outputs)
        layers = [Layer(suffix, source["logits"], source["pred_boxes"]) for suffix, source in sources.items()]
        denoising = outputs.get("dn_auxiliary_outputs", ())
        if denoising:
            pairs = denoising_pairs(outputs["denoising_meta_values"], padded, denoising[0]["logits"].shape[1])
            for index, source in enumerate(denoising):
                sources[f"_dn_{index}"] = source
                layers.append(Layer(f"_dn_{index}", source["logits"], source["pred_boxes"], pairs))
        num_boxes = self.num_boxes(padded.counts)
        if num_boxes is None:
            num_boxes = padded.counts.sum(dtype=torch.float32).clamp(min=1)
        kind = self.class_loss()
        core = LossCore(self.our_matcher(), kind, self.empty_weight if kind.is_softmax else None)  # type: ignore[attr-defined]
        names = self.names._replace(cardinality_error="cardinality_error" if "cardinality" in self.losses else None)
        weights = getattr(self, "weight_dict", None)
        losses: dict[str, Tensor] = {}
        for stack in core.score(layers, padded, num_boxes):
            losses |= stack.named(names, weights)
            for place, layer in enumerate(stack.layers):
                groups = 1 if layer.given_pairs is None else layer.given_pairs.shape[1]
                for name in self.their_losses(sources[layer.suffix]):
                    indices = stack.index_pairs(place, counts_of(renamed))
                    own = self.get_loss(name, sources[layer.suffix], targets, indices, num_boxes * groups)
                    losses |= {key + layer.suffix: own[key] * (weights[key] if weights else 1) for key in own}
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
    names = LossNames(class_loss="loss_vfl")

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
        raise CannotPatch(f"{function.__name__} does not use {name} in this version")
    fused = type(name, (mixin, function.__globals__[name]), {})
    return Rebound(lambda used, value: fused if used == name else value)(function)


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
            raise CannotPatch(
                f"its loss function, {getattr(function, '__name__', function)}, is not one whose formula we have"
            )
        if not getattr(module.config, "use_focal_loss", True):
            raise CannotPatch("without use_focal_loss its matcher takes a softmax with no no-object class")
        module.loss_function = FusedLoss(function)
    return "batched exact matcher and fused loss"


REPLACERS: list[Replacer] = [Replacer("loss", replace_loss)]

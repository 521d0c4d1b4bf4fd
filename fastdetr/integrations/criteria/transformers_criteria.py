"""Mixins for the criteria that transformers' loss functions build, which score all layers at once."""

from typing import Any

import torch
from torch import Tensor

from fastdetr.losses.core import LossCore, local_num_boxes, mean_num_boxes
from fastdetr.losses.layers import Layer
from fastdetr.losses.localisation import Localisation
from fastdetr.losses.matcher import HungarianMatcher, Outputs
from fastdetr.losses.outputs import denoising_pairs, edges_of
from fastdetr.losses.scored import Losses, LossNames, named_losses
from fastdetr.reference.class_loss import ClassLoss
from fastdetr.runtime.constants import constant
from fastdetr.structures.targets import TargetDicts, Targets, counts_of, packed


def accelerate_num_boxes(counts: Tensor, collective_calls: int = 1) -> Tensor:
    """Under accelerate they average over ranks and then divide again; that stays, and so does their number of calls."""
    from transformers.loss import loss_for_object_detection as theirs

    if not theirs.is_accelerate_available() or not theirs.PartialState._shared_state:
        return local_num_boxes(counts)
    ranks = theirs.PartialState().num_processes
    total = counts.sum(dtype=torch.float32)
    means = [theirs.reduce(total) for _ in range(collective_calls if ranks > 1 else 1)]
    return (means[0] / ranks).clamp(min=1)


class DetrLoss:
    """For ImageLoss. Its mask losses stay its own, on our pairs."""

    aux_prefix = ""

    def to(self, device: torch.device) -> "DetrLoss":
        """The criterion is built anew for every step, and moving its buffers would wait for the device each time."""
        return self

    def core(self: Any, layers: list[Layer]) -> LossCore:
        """Returns the loss core with the host's settings."""
        class_weight = constant(tuple(self.empty_weight.tolist()), layers[0].logits.device)
        return LossCore(self.our_matcher(), ClassLoss.named("cross_entropy"), class_weight)

    def our_matcher(self: Any, **settings: Any) -> HungarianMatcher:
        """Returns our matcher with the host's weights."""
        return HungarianMatcher(self.matcher.class_cost, self.matcher.bbox_cost, self.matcher.giou_cost, **settings)

    def num_boxes(self, counts: Tensor) -> Tensor:
        """Returns what the sums are divided by."""
        return accelerate_num_boxes(counts)

    def layers(self, outputs: Outputs, targets: Targets) -> list[Layer]:
        """Lists the layers under transformers' keys, the last decoder layer first."""

        def layer(suffix: str, source: Outputs, pairs: Tensor | None = None) -> Layer:
            return Layer(suffix, source["logits"], source["pred_boxes"], pairs, edges=edges_of(source))

        earlier = outputs.get("auxiliary_outputs", ())
        layers = [layer("", outputs), *[layer(f"_{self.aux_prefix}{n}", source) for n, source in enumerate(earlier)]]
        if "enc_outputs" in outputs:
            layers.append(layer("_enc", outputs["enc_outputs"]))
        denoising = outputs.get("dn_auxiliary_outputs", ())
        if denoising:
            pairs = denoising_pairs(outputs["denoising_meta_values"], targets, denoising[0]["logits"].shape[1])
            layers += [layer(f"_dn_{n}", source, pairs) for n, source in enumerate(denoising)]
        return layers

    def forward(self: Any, outputs: Outputs, targets: TargetDicts) -> Losses:
        """Takes the host's arguments, and returns its result."""
        renamed = [{"labels": target["class_labels"], "boxes": target["boxes"]} for target in targets]
        padded = packed(renamed, outputs["logits"].device, self.num_classes, "boxes")
        layers = self.layers(outputs, padded)
        num_boxes = self.num_boxes(padded.counts)
        stacks = self.core(layers).score(layers, padded, num_boxes)
        names = LossNames.of(self.losses)._replace(class_error=None)
        losses = named_losses(stacks, names, getattr(self, "weight_dict", None))
        if "masks" in self.losses:
            losses |= self.loss_masks(outputs, targets, stacks[0].index_pairs(0, counts_of(renamed)), num_boxes)
        return losses


class DeformableLoss(DetrLoss):
    """For DeformableDetrImageLoss, which Conditional and DAB DETR use too."""

    def core(self: Any, layers: list[Layer]) -> LossCore:
        return LossCore(self.our_matcher(class_cost="focal"), ClassLoss.named("focal", self.focal_alpha))


class LwDetrLoss(DetrLoss):
    """For LwDetrImageLoss, which RF-DETR uses too."""

    def groups(self: Any) -> int:
        """The number of query groups."""
        return self.group_detr if self.training else 1

    def core(self: Any, layers: list[Layer]) -> LossCore:
        matcher = self.our_matcher(class_cost="focal", groups=self.groups())
        return LossCore(matcher, ClassLoss.named("iou_bce", self.focal_alpha))

    def num_boxes(self, counts: Tensor) -> Tensor:
        return mean_num_boxes(counts, self.groups())


class RtDetrLoss(DetrLoss):
    """For RTDetrLoss."""

    aux_prefix = "aux_"

    def core(self: Any, layers: list[Layer]) -> LossCore:
        matcher = self.our_matcher(class_cost="focal", alpha=self.matcher.alpha, gamma=self.matcher.gamma)
        return LossCore(matcher, ClassLoss.named("varifocal", self.alpha, self.gamma), averages_over_ranks=False)

    def num_boxes(self, counts: Tensor) -> Tensor:
        return local_num_boxes(counts)


class DFineLoss(RtDetrLoss):
    """For DFineLoss, which is another function than the original's: it has no union matching."""

    def core(self: Any, layers: list[Layer]) -> LossCore:
        core = RtDetrLoss.core(self, layers)
        edges = [layer.edges for layer in layers if layer.edges]
        if edges:
            up, reg_scale = constant((float(self.up), float(self.reg_scale)), layers[0].logits.device)
            core.localisation = Localisation.of(edges[0], up, reg_scale, recounts_denoising=True)
        return core


class Deimv2Loss(DFineLoss):
    """For Deimv2Loss."""

    def core(self: Any, layers: list[Layer]) -> LossCore:
        core = DFineLoss.core(self, layers)
        core.class_loss = ClassLoss.named("mal", self.mal_alpha, self.gamma)
        core.union_matching = self.use_dense_one_to_one
        return core

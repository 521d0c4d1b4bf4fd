"""The original criterion's methods, each of which scores one layer on a list of pairs, for subclasses to build on.

They use the plain formulas and no kernel, because a user's matcher may name a query or a target twice.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastdetr.losses.detr_masks import mask_losses
from fastdetr.losses.matcher import Outputs, coords_key, coords_of, required_masks
from fastdetr.losses.point_masks import PointLoss
from fastdetr.losses.scored import NAMED_CLASS_LOSSES, Losses
from fastdetr.reference import set_loss as reference
from fastdetr.reference.class_loss import IOU_LOSSES, ClassLoss
from fastdetr.reference.precision import at_least_fp32
from fastdetr.structures.results import Indices
from fastdetr.structures.targets import TargetDicts, Targets, zero_coords


class _Pairs(NamedTuple):
    images: Tensor  # [P], like the next two
    queries: Tensor
    labels: Tensor
    predicted: Tensor  # [P, 4], like the next
    truth: Tensor


class LossMethods(nn.Module):
    """Each `loss_` method takes one layer's outputs, the targets, the matcher's pairs and the number to divide by."""

    matcher: Any
    kind: ClassLoss
    empty_weight: Tensor
    point_loss: PointLoss | None = None

    def get_loss(
        self, loss: str, outputs: Outputs, targets: TargetDicts, indices: Indices, num_boxes: Tensor, **options: Any
    ) -> Losses:
        """Calls the method for one entry of `losses`."""
        if hasattr(self, f"loss_{loss}"):
            return getattr(self, f"loss_{loss}")(outputs, targets, indices, num_boxes, **options)
        if loss in NAMED_CLASS_LOSSES:
            return {f"loss_{loss}": self.loss_labels(outputs, targets, indices, num_boxes, log=False)["loss_ce"]}
        known = ", ".join(["labels", "boxes", "lines", "cardinality", "masks", *NAMED_CLASS_LOSSES])
        raise ValueError(f"unknown loss {loss!r}: use one of {known}, or define loss_{loss}")

    def loss_labels(
        self, outputs: Outputs, targets: TargetDicts, indices: Indices, num_boxes: Tensor, log: bool = True
    ) -> Losses:
        """Returns `loss_ce`, and with `log` also `class_error`."""
        logits = at_least_fp32(outputs["pred_logits"])
        pairs = self._pairs(outputs, targets, indices)
        labels = pairs.labels.new_full(logits.shape[:2], reference.NO_LABEL)
        labels[pairs.images, pairs.queries] = pairs.labels
        quality: Tensor | float = 1.0
        if self.kind.name in IOU_LOSSES:
            _, iou, _ = reference.box_losses(pairs.predicted.detach(), pairs.truth, True, self._iou_eps())
            quality = logits.new_zeros(labels.shape).index_put((pairs.images, pairs.queries), iou)
        class_weight = self.class_weight(logits.device)
        total = reference.row_losses(logits, labels, quality, class_weight, self.kind).sum()
        divisor = reference.class_divisor(logits, labels[None], class_weight, self.kind, num_boxes)
        losses = {"loss_ce": (total / divisor).reshape(())}
        if log:
            losses["class_error"], _ = self._errors(outputs, targets, labels)
        return losses

    def loss_boxes(self, outputs: Outputs, targets: TargetDicts, indices: Indices, num_boxes: Tensor) -> Losses:
        """Returns `loss_bbox` and `loss_giou`."""
        pairs = self._pairs(outputs, targets, indices)
        l1, _, giou_loss = reference.box_losses(pairs.predicted, pairs.truth, True, self._iou_eps())
        return {"loss_bbox": l1.sum() / num_boxes, "loss_giou": giou_loss.sum() / num_boxes}

    def loss_lines(self, outputs: Outputs, targets: TargetDicts, indices: Indices, num_boxes: Tensor) -> Losses:
        """Returns `loss_line`."""
        pairs = self._pairs(outputs, targets, indices)
        l1, _, _ = reference.box_losses(pairs.predicted, pairs.truth, giou=False)
        return {"loss_line": l1.sum() / num_boxes}

    def loss_cardinality(self, outputs: Outputs, targets: TargetDicts, indices: Indices, num_boxes: Tensor) -> Losses:
        """Returns `cardinality_error`, which has no gradient."""
        logits = outputs["pred_logits"]
        no_labels = logits.new_full(logits.shape[:2], reference.NO_LABEL, dtype=torch.int64)
        _, cardinality_error = self._errors(outputs, targets, no_labels)
        return {"cardinality_error": cardinality_error}

    def loss_masks(self, outputs: Outputs, targets: TargetDicts, indices: Indices, num_boxes: Tensor) -> Losses:
        """Returns `loss_mask` and `loss_dice`."""
        if isinstance(targets, Targets) or not all(["masks" in target for target in targets]):
            raise ValueError("the mask losses need targets as a list of dicts, each with 'masks'")
        if self.point_loss is None:
            per_pixel, dice = mask_losses(outputs, [target["masks"] for target in targets], indices)
        else:
            masks = required_masks(outputs.get("pred_masks"), outputs["pred_logits"])
            _, matched = self._get_tgt_permutation_idx(indices)
            pairs = torch.stack([*self._get_src_permutation_idx(indices), matched]).to(masks.device)
            padded = Targets.from_list(targets, key="masks", masks=True).to(masks.device)
            per_pixel, dice = self.point_loss(masks, padded, pairs).sum(1)
        return {"loss_mask": per_pixel / num_boxes, "loss_dice": dice / num_boxes}

    def class_weight(self, device: torch.device) -> Tensor | None:
        """The weights [C] of a softmax loss's classes, or None for a sigmoid loss."""
        return self.empty_weight.to(device, torch.float32, non_blocking=True) if self.kind.is_softmax else None

    def _iou_eps(self) -> float:
        return getattr(self.matcher, "iou_eps", 0.0)

    def _get_src_permutation_idx(self, indices: Indices) -> tuple[Tensor, Tensor]:
        return _with_images([queries for queries, _ in indices])

    def _get_tgt_permutation_idx(self, indices: Indices) -> tuple[Tensor, Tensor]:
        return _with_images([matched for _, matched in indices])

    def _errors(self, outputs: Outputs, targets: TargetDicts, labels: Tensor) -> Tensor:
        logits = at_least_fp32(outputs["pred_logits"].detach())
        counts = Targets.from_list(targets, key=coords_key(outputs)).counts.to(logits.device)
        return reference.errors(logits[None], labels[None], counts, self.kind)[:, 0]

    def _pairs(self, outputs: Outputs, targets: TargetDicts, indices: Indices) -> _Pairs:
        key = coords_key(outputs)
        coords = at_least_fp32(coords_of(outputs, key))
        images, queries = [index.to(coords.device) for index in self._get_src_permutation_idx(indices)]
        labels = []
        truth = []
        for target, (_, matched) in zip(targets, indices, strict=True):
            matched = torch.as_tensor(matched, dtype=torch.int64, device=target["labels"].device)
            labels.append(target["labels"][matched].long())
            has_coords = key != "masks"
            truth.append(
                target[key].reshape(-1, 4)[matched] if has_coords else zero_coords(matched.shape, coords.device)
            )
        predicted = coords[images, queries]
        return _Pairs(images, queries, torch.cat(labels).to(coords.device), predicted, torch.cat(truth).to(predicted))


def _with_images(per_image: list[Tensor]) -> tuple[Tensor, Tensor]:
    per_image = [torch.as_tensor(chosen, dtype=torch.int64) for chosen in per_image]
    images = [torch.full_like(chosen, image) for image, chosen in enumerate(per_image)]
    return torch.cat(images), torch.cat(per_image)

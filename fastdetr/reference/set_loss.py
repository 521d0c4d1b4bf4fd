"""The set loss, in parts that the criterion's overridable methods use too.

Predictions are [L, B, Q, ...] and every result is [L]. No shape depends on the data, so none of
this synchronises with a GPU.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdetr.boxes import iou_and_giou
from fastdetr.reference.class_loss import ClassLoss, sigmoid_loss, softmax_loss
from fastdetr.structures import SetLoss, Targets


class Pairs(NamedTuple):
    """Up to P matched pairs per layer and image."""

    query: Tensor  # [L, B, P], always in range
    matched: Tensor  # boolean [L, B, P]
    labels: Tensor  # [B, P]
    coords: Tensor  # [B, P, 4], finite where unmatched

    @classmethod
    def of(cls, query_of_target: Tensor, targets: Targets, queries: int) -> "Pairs":
        """From [L, B, G, T], with each group's queries counted from zero."""
        groups = query_of_target.shape[2]
        real, group_size = targets.real(), queries // groups
        query = query_of_target.clamp(0, group_size - 1)
        matched = (query == query_of_target) & real[:, None]
        labels, coords = targets.labels, targets.coords.where(real[..., None], 0)
        if groups > 1:
            query = query + torch.arange(0, queries, group_size, device=real.device)[:, None]
            labels, coords = labels.repeat(1, groups), coords.repeat(1, groups, 1)
        return cls(query.flatten(2), matched.flatten(2), labels, coords)

    def per_query(self, values: Tensor, queries: int, unmatched: int) -> Tensor:
        """Moves one value per pair to its query: [L, B, Q]."""
        with_dump = values.new_full((*self.query.shape[:2], queries + 1), unmatched)
        return with_dump.scatter(2, self.query.where(self.matched, queries), values.expand_as(self.query))[..., :-1]

    def query_labels(self, logits: Tensor) -> Tensor:
        """[L, B, Q]; -1 for no object."""
        return self.per_query(self.labels.clamp(0, logits.shape[3] - 1), logits.shape[2], -1)


def box_losses(coords: Tensor, pairs: Pairs, giou: bool) -> tuple[Tensor, Tensor | None]:
    """The sums of L1 and of 1 - GIoU as [2, L], and each pair's IoU."""
    source = coords.float().permute(3, 0, 1, 2).gather(3, pairs.query.expand(4, -1, -1, -1))
    target = pairs.coords.permute(2, 0, 1).contiguous()[:, None]
    gaps = (source - target).abs()
    iou, generalised = iou_and_giou(source, target, gaps) if giou else (None, torch.ones_like(gaps[0]))
    return (torch.stack([gaps.sum(0), 1 - generalised]) * pairs.matched).sum(
        (2, 3)
    ), None if iou is None else iou.detach()


def class_loss(
    logits: Tensor,
    pairs: Pairs,
    pair_iou: Tensor | None,
    kind: ClassLoss,
    class_weight: Tensor | None,
    num_boxes: Tensor | float,
) -> Tensor:
    labels = pairs.query_labels(logits)
    if not kind.is_softmax:
        iou = None if pair_iou is None else pairs.per_query(pair_iou, logits.shape[2], 0)
        return sigmoid_loss(logits.float(), labels, iou, kind).sum((1, 2)) / num_boxes
    assert class_weight is not None
    weights = class_weight[labels]
    total = (softmax_loss(logits.float(), labels, kind) * weights).sum((1, 2))
    if kind.name == "softmax_focal":
        return total / max(labels.shape[1] * labels.shape[2], 1)
    weight = weights.sum((1, 2))
    return total / weight.where(weight > 0, 1)


def class_error(logits: Tensor, pairs: Pairs, best_logit: Tensor) -> Tensor:
    """The percentage of matched queries that score some other class above the right one."""
    flat_index = pairs.query * logits.shape[3] + pairs.labels.clamp(0, logits.shape[3] - 1)
    right = pairs.matched & (logits.flatten(2).gather(2, flat_index) >= best_logit.gather(2, pairs.query))
    return 100 - 100 * right.sum((1, 2)) / pairs.matched.sum((1, 2)).clamp(min=1)


def cardinality_error(logits: Tensor, counts: Tensor, kind: ClassLoss) -> tuple[Tensor, Tensor]:
    """The mean error in the number of objects, and each query's highest logit."""
    best = logits[..., : kind.object_classes(logits)].amax(3)
    is_object = best >= logits[..., -1] if kind.is_softmax else best > 0
    error = (is_object.sum(2) - counts).abs().sum(1) / max(len(counts), 1)
    return error, torch.maximum(best, logits[..., -1])


def poison(logits: Tensor, coords: Tensor, targets: Targets, kind: ClassLoss, boxes: bool) -> Tensor:
    """Zero, or NaN for a layer with a non-finite prediction, and for all if a target is invalid and could not raise."""
    sums = logits.detach().sum((1, 2, 3), dtype=torch.float32) + coords.detach().sum((1, 2, 3), dtype=torch.float32)
    if logits.is_cpu and not torch.compiler.is_compiling():
        return sums * 0
    return (sums * 0).masked_fill(targets.invalid(kind.object_classes(logits), boxes=boxes).any(), torch.nan)


def set_loss(
    logits: Tensor,
    coords: Tensor,
    targets: Targets,
    query_of_target: Tensor,
    status: Tensor | None,
    num_boxes: Tensor | None,
    class_weight: Tensor | None,
    kind: ClassLoss,
    giou: bool,
) -> SetLoss:
    pairs = Pairs.of(query_of_target, targets, logits.shape[2])
    if num_boxes is None:
        num_boxes = (targets.counts.sum() * query_of_target.shape[2]).clamp(min=1)
    box_sums, iou = box_losses(coords, pairs, giou)
    terms = torch.cat([class_loss(logits, pairs, iou, kind, class_weight, num_boxes)[None], box_sums / num_boxes])

    nan = poison(logits, coords, targets, kind, giou)
    if status is not None:
        nan = nan.masked_fill(status.flatten(1).any(1), torch.nan)
    if not logits.is_cpu or torch.compiler.is_compiling() or nan.any():
        terms = terms * (1 + nan) + nan * coords.sum((1, 2, 3), dtype=torch.float32)  # reaches unmatched boxes too

    cardinality, best_logit = cardinality_error(logits.detach(), targets.counts, kind)
    return SetLoss(terms, torch.stack([class_error(logits.detach(), pairs, best_logit), cardinality]))

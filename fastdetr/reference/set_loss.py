"""DETR's loss on matched pairs. No shape depends on the data, so none of this waits for a GPU."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastdetr.reference.box_iou import Corners, iou_and_giou
from fastdetr.reference.class_loss import IOU_LOSSES, ClassLoss, sigmoid_loss, softmax_loss
from fastdetr.reference.precision import at_least_fp32
from fastdetr.structures.results import PairLosses
from fastdetr.structures.targets import Targets

NO_LABEL = -1


class Inputs(NamedTuple):
    logits: Tensor  # [L, B, Q, C]
    coords: Tensor  # [L, B, Q, 4]
    labels: Tensor  # int64 [B, T]
    target_coords: Tensor  # fp32 [B, T, 4]
    counts: Tensor  # int64 [B]
    query_of_target: Tensor  # int64 [L, B, G, T], counted within each of G equal groups of queries
    status: Tensor | None  # the solver's, [L, B, G]
    num_boxes: Tensor  # fp32 []
    class_weight: Tensor | None  # fp32 [C], for the softmax losses
    pair_weights: Tensor | None  # fp32 [L, B, G, T]
    class_targets: Tensor | None  # fp32 [L, B, G, T]
    class_loss: str
    alpha: float
    gamma: float
    giou: bool
    iou_eps: float

    @property
    def kind(self) -> ClassLoss:
        """The class loss with its parameters."""
        return ClassLoss(self.class_loss, self.alpha, self.gamma)


class Pairs(NamedTuple):
    """P = G x T slots per layer and image. A slot without a pair holds harmless values."""

    matched: Tensor  # boolean [L, B, P]
    query: Tensor  # [L, B, P], counted over all groups
    labels: Tensor  # [L, B, P]
    l1: Tensor  # [L, B, P]
    iou: Tensor  # [L, B, P]; zero for line segments, like the next
    giou_loss: Tensor  # [L, B, P]


RowLosses = Callable[[Tensor, Tensor, Tensor | float, Tensor | None, ClassLoss], Tensor]


def row_losses(
    logits: Tensor, labels: Tensor, quality: Tensor | float, class_weight: Tensor | None, kind: ClassLoss
) -> Tensor:
    """Returns each query's class loss [...].

    Args:
        logits: [..., C].
        labels: [...], with NO_LABEL for an unmatched query.
        quality: [...] or a number, as in fastdetr.reference.class_loss.sigmoid_loss.
        class_weight: [C], for the softmax losses.
        kind: The loss.
    """
    if kind.is_softmax:
        assert class_weight is not None
        classes = with_no_object(labels, logits)
        return class_weight.take(classes) * softmax_loss(logits, classes, kind)
    is_label = labels[..., None] == torch.arange(logits.shape[-1], device=logits.device)
    if isinstance(quality, Tensor):
        quality = quality[..., None]
    return sigmoid_loss(logits, is_label, quality, kind).sum(-1)


def set_loss(inputs: Inputs, class_losses: RowLosses = row_losses) -> tuple[Tensor, Tensor]:
    """Returns each layer's class, L1 and GIoU losses [3, L], and its class and cardinality errors [2, L].

    A tuned version passes its own `class_losses`.
    """
    logits = at_least_fp32(inputs.logits)
    queries = logits.shape[2]
    pairs = matched_pairs(inputs)
    labels = per_query(pairs, pairs.labels, queries, NO_LABEL)
    quality = _quality(inputs, pairs)
    if isinstance(quality, Tensor):
        quality = per_query(pairs, quality, queries, 0)
    class_sum = class_losses(logits, labels, quality, inputs.class_weight, inputs.kind).sum((1, 2))
    class_loss = class_sum / class_divisor(logits, labels, inputs.class_weight, inputs.kind, inputs.num_boxes)

    weights = pairs.matched.to(logits.dtype)
    if inputs.pair_weights is not None:
        weights = inputs.pair_weights.flatten(2).where(pairs.matched, 0)
    # Adding nothing of every box lets an invalid layer's NaN reach the gradients of the unmatched ones too.
    nothing = 0 * at_least_fp32(inputs.coords).sum((1, 2, 3))
    l1_loss = (weights * pairs.l1).sum((1, 2)) / inputs.num_boxes + nothing
    giou_loss = (weights * pairs.giou_loss).sum((1, 2)) / inputs.num_boxes

    terms = torch.stack([class_loss, l1_loss, giou_loss])
    terms = terms * torch.where(_is_invalid(inputs, pairs, labels), torch.nan, 1.0)
    return terms, errors(logits.detach(), labels, inputs.counts, inputs.kind)


def pair_losses(inputs: Inputs) -> PairLosses:
    """Returns each pair's own values as [L, B, P]. In an invalid layer they are NaN."""
    pairs = matched_pairs(inputs)
    rows = at_least_fp32(_matched_rows(inputs.logits, pairs.query))
    quality = _quality(inputs, pairs)
    class_loss = row_losses(rows, pairs.labels, quality, inputs.class_weight, inputs.kind)
    labels = per_query(pairs, pairs.labels, inputs.logits.shape[2], NO_LABEL)
    factor = torch.where(_is_invalid(inputs, pairs, labels), torch.nan, 1.0)[:, None, None]
    values = [value.where(pairs.matched, 0) * factor for value in (class_loss, pairs.l1, pairs.giou_loss, pairs.iou)]
    return PairLosses(pairs.matched, *values)


def matched_pairs(inputs: Inputs) -> Pairs:
    """Gathers each pair's prediction and target, and computes its box losses."""
    layers, _, groups, capacity = inputs.query_of_target.shape
    device = inputs.logits.device
    group_size = inputs.logits.shape[2] // groups
    is_real = torch.arange(capacity, device=device) < inputs.counts[:, None]
    matched = (inputs.query_of_target >= 0) & is_real[:, None]
    first_query = torch.arange(groups, device=device)[:, None] * group_size
    query = (inputs.query_of_target.clamp(0, group_size - 1) + first_query).flatten(2)

    labels = inputs.labels.clamp(0, inputs.kind.object_classes(inputs.logits) - 1).repeat(1, groups)
    truth = inputs.target_coords.where(is_real[..., None], 0).repeat(1, groups, 1)
    predicted = at_least_fp32(_matched_rows(inputs.coords, query))
    l1, iou, giou_loss = box_losses(predicted, truth, inputs.giou, inputs.iou_eps)
    return Pairs(matched.flatten(2), query, labels.expand(layers, -1, -1), l1, iou, giou_loss)


def box_losses(predicted: Tensor, truth: Tensor, giou: bool, iou_eps: float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the L1 distance, the IoU and 1 - GIoU of paired coords [..., 4]. Without `giou` the last two are zero."""
    l1 = (predicted - truth).abs().sum(-1)
    if not giou:
        return l1, torch.zeros_like(l1), torch.zeros_like(l1)
    iou, generalised_iou = iou_and_giou(Corners.from_centres(predicted), Corners.from_centres(truth), iou_eps)
    return l1, iou, 1 - generalised_iou


def per_query(pairs: Pairs, values: Tensor, queries: int, elsewhere: int) -> Tensor:
    """Moves one value per pair [L, B, P] to its query [L, B, Q]. Unmatched queries get `elsewhere`."""
    spare_slot = queries
    result = values.new_full((*values.shape[:2], queries + 1), elsewhere)
    return result.scatter(2, pairs.query.where(pairs.matched, spare_slot), values)[..., :queries]


def _quality(inputs: Inputs, pairs: Pairs) -> Tensor | float:
    """What a sigmoid loss's target is made from, as [L, B, P] or 1."""
    if inputs.class_targets is not None:
        return inputs.class_targets.flatten(2).where(pairs.matched, 0)
    if inputs.class_loss in IOU_LOSSES:
        return pairs.iou.detach()
    return 1.0


def _matched_rows(predictions: Tensor, query: Tensor) -> Tensor:
    """[L, B, P, N] from predictions [L, B, Q, N]."""
    return predictions.gather(2, query[..., None].expand(-1, -1, -1, predictions.shape[3]))


def with_no_object(labels: Tensor, logits: Tensor) -> Tensor:
    """Replaces NO_LABEL by the last class."""
    return labels.where(labels != NO_LABEL, logits.shape[-1] - 1)


def class_divisor(
    logits: Tensor, labels: Tensor, class_weight: Tensor | None, kind: ClassLoss, num_boxes: Tensor | float
) -> Tensor | float:
    """What the sum of `row_losses` is divided by: DETR takes a weighted mean, LETR a plain one, and the others N."""
    if kind.name == "cross_entropy":
        assert class_weight is not None
        total_weight = class_weight.take(with_no_object(labels, logits)).sum((1, 2))
        return total_weight.where(total_weight > 0, 1)
    if kind.name == "softmax_focal":
        return max(labels.shape[1] * labels.shape[2], 1)
    return num_boxes


def errors(logits: Tensor, labels: Tensor, counts: Tensor, kind: ClassLoss) -> Tensor:
    """Returns the class error and the cardinality error [2, L], from logits [L, B, Q, C] and labels [L, B, Q].

    The first is the percentage of matched queries that favour another class. The second is the mean absolute error in
    the number of objects per image.
    """
    best_object = logits[..., : kind.object_classes(logits)].amax(3)
    is_object = best_object >= logits[..., -1] if kind.is_softmax else best_object > 0
    cardinality_error = (is_object.sum(2) - counts).abs().sum(1).to(logits.dtype) / max(counts.shape[0], 1)

    is_matched = labels != NO_LABEL
    is_right = is_matched & (logits.gather(3, labels.clamp(min=0)[..., None]).squeeze(3) >= best_object)
    if kind.is_softmax:
        is_right = is_right & is_object
    class_error = 100 - 100 * is_right.sum((1, 2)).to(logits.dtype) / is_matched.sum((1, 2)).clamp(min=1)
    return torch.stack([class_error, cardinality_error])


def _is_invalid(inputs: Inputs, pairs: Pairs, labels: Tensor) -> Tensor:
    """Boolean [L]: the layers whose losses and gradients must be NaN."""
    # A sum is finite only if all its terms are.
    sums = [at_least_fp32(values.detach()).sum((1, 2, 3)) for values in (inputs.logits, inputs.coords)]
    invalid = ~(sums[0] + sums[1]).isfinite()
    if inputs.status is not None:
        invalid = invalid | (inputs.status != 0).flatten(1).any(1)
    group_size = inputs.logits.shape[2] // inputs.query_of_target.shape[2]
    beyond_group = pairs.matched & (inputs.query_of_target.flatten(2) >= group_size)
    names_a_query_twice = (labels != NO_LABEL).sum((1, 2)) != pairs.matched.sum((1, 2))
    targets = Targets(inputs.labels, inputs.target_coords, inputs.counts)
    bad_targets = targets.invalid(inputs.kind.object_classes(inputs.logits), boxes=inputs.giou).any()
    return invalid | beyond_group.flatten(1).any(1) | names_a_query_twice | bad_targets

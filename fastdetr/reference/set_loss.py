"""The set loss, with its gradient in closed form: a batch's few pairs take less time than autograd's bookkeeping.

Predictions are [L, B, Q, ...] and every result is [L]. No shape depends on the data, so none of
this synchronises with a GPU.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastdetr.reference.class_loss import ClassLoss, sigmoid_loss, softmax_loss
from fastdetr.runtime.backends import on_host
from fastdetr.runtime.constants import constant
from fastdetr.structures.boxes import Overlap
from fastdetr.structures.results import SetLoss
from fastdetr.structures.targets import Targets

_PER_LAYER = (1, 2, 3)


class Pairs(NamedTuple):
    """Up to P matched pairs per layer and image."""

    query: Tensor  # [L, B, P, 1], always in range
    unmatched: Tensor  # boolean [L, B, P, 1]
    labels: Tensor  # [B, P, 1]
    coords: Tensor  # [B, P, 4]
    groups: int

    @classmethod
    def of(cls, query_of_target: Tensor, targets: Targets, queries: int, classes: int) -> "Pairs":
        """From anyone's [L, B, G, T], with each group's queries counted from zero."""
        ignored = (query_of_target >= queries // query_of_target.shape[2]) | targets.padding()[:, None]
        in_range = Targets(targets.labels.clamp(0, classes - 1), targets.coords.detach(), targets.counts)
        return cls.solved(query_of_target.masked_fill(ignored, -1), in_range, queries)

    @classmethod
    def solved(cls, query_of_target: Tensor, targets: Targets, queries: int) -> "Pairs":
        """From the solver's result for valid targets."""
        layers, batch, groups, capacity = query_of_target.shape
        chosen = query_of_target.reshape(layers, batch, groups * capacity, 1)
        query, labels, coords = chosen.relu(), targets.labels.unsqueeze(2), targets.coords
        if groups > 1:
            first_queries = torch.arange(0, queries, queries // groups, device=query.device)
            query += first_queries.repeat_interleave(capacity)[:, None]
            labels, coords = labels.repeat(1, groups, 1), coords.repeat(1, groups, 1)
        return cls(query, chosen.signbit(), labels, coords, groups)

    def per_query(self, values: Tensor, queries: int, elsewhere: int) -> Tensor:
        """Moves one value per pair to its query: [L, B, Q, 1]."""
        with_dump = values.new_full((*self.query.shape[:2], queries + 1, 1), elsewhere)
        with_dump.scatter_(2, self.query.masked_fill(self.unmatched, queries), values.expand_as(self.query))
        return with_dump.narrow(2, 0, queries)


class _ClassTerms(NamedTuple):
    loss: Tensor  # [L, B, Q, 1]
    divisor: Tensor  # [L]
    slopes: Tensor  # [L, B, Q, C]
    row_slopes: Tensor  # a further factor, for each query or for all
    is_object: Tensor  # [L, B, Q, 1]: by the prediction
    is_right: Tensor  # [L, B, Q or P, 1]: matched, and no class scores above the right one


def _bits(values: Tensor) -> Tensor:
    """As integers, positive floats keep their order and others are not positive; `amax` is four times as fast."""
    return values.view(torch.int32)


def _softmax_terms(logits: Tensor, probabilities: Tensor, pairs: Pairs, weight: Tensor, kind: ClassLoss) -> _ClassTerms:
    layers, batch, queries, classes = logits.shape
    column = pairs.per_query(pairs.labels, queries, classes - 1)
    p, weights = probabilities.gather(3, column), weight.take(column)
    objects, no_object = probabilities.split_with_sizes([classes - 1, 1], 3)
    best = _bits(objects).amax(3, keepdim=True).view(torch.float32)
    is_object = best >= no_object
    is_right = (p >= best).logical_and_(is_object).logical_and_(column != classes - 1)
    loss, slopes, row_slopes = softmax_loss(logits, probabilities, column, p, weights, kind)
    if kind.name == "cross_entropy":
        divisor = torch.threshold_(weights.sum(_PER_LAYER), 0, 1)
    else:
        divisor = weights.new_full((layers,), max(batch * queries, 1))
    return _ClassTerms(loss, divisor, slopes, row_slopes, is_object, is_right)


def _sigmoid_terms(logits: Tensor, pairs: Pairs, iou: Tensor | None, num_boxes: Tensor, kind: ClassLoss) -> _ClassTerms:
    layers, _, queries, classes = logits.shape
    labels = pairs.per_query(pairs.labels, queries, -1)
    iou = None if iou is None or kind.name == "focal" else pairs.per_query(iou.unsqueeze(3), queries, 0)
    loss, slopes = sigmoid_loss(logits, labels.relu(), labels >= 0, iou, kind)
    rows = logits.gather(2, pairs.query.expand(-1, -1, -1, classes))
    is_wrong = rows.gather(3, pairs.labels.expand_as(pairs.query)) < rows.amax(3, keepdim=True)
    is_object, is_right = _bits(logits).amax(3, keepdim=True) > 0, ~is_wrong.logical_or_(pairs.unmatched)
    return _ClassTerms(loss, num_boxes.expand(layers), slopes, loss.new_ones(()), is_object, is_right)


def _box_terms(source: Tensor, pairs: Pairs, giou: bool) -> tuple[Tensor, Tensor | None]:
    """For L1 and then 1 - GIoU, each pair's value and four slopes, as [2, 5, L, B, P, 1]; and each pair's IoU."""
    source, target = source.permute(3, 0, 1, 2), pairs.coords.permute(2, 0, 1).unsqueeze(1)
    difference = source - target
    gaps = difference.abs()
    parts, iou = [gaps.sum(0, keepdim=True), difference.sign()], None
    if giou:
        overlap = Overlap.of(source[2:], target[2:], gaps[:2])
        parts += [(overlap.slack - overlap.iou).add_(1).unsqueeze(0), *overlap.loss_slopes(*difference.chunk(2))]
        iou = overlap.iou
    else:
        parts += [torch.zeros_like(part) for part in parts]
    return torch.cat(parts).view(2, 5, *pairs.query.shape).masked_fill_(pairs.unmatched, 0), iou


def _poison(logits: Tensor, coords: Tensor, targets: Targets, kind: ClassLoss, boxes: bool) -> Tensor:
    """Zero, or NaN for a layer with a non-finite prediction, and for all if a target is invalid and could not raise."""
    sums = logits.sum(_PER_LAYER).add_(coords.sum(_PER_LAYER))
    if on_host(logits):
        return sums.sub_(sums)
    return (sums * 0).masked_fill(targets.invalid(kind.object_classes(logits), boxes=boxes).any(), torch.nan)


def cardinality_error(is_object: Tensor, counts: Tensor) -> Tensor:
    """The mean error in the number of objects, from [L, B, Q, 1]."""
    return is_object.sum((2, 3)).sub_(counts).abs_().sum(1) / max(counts.shape[0], 1)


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
    pairs, values = Pairs.of(query_of_target, targets, *logits.shape[2:]), (logits.detach(), coords.detach())
    return measure(*values, targets, pairs, status, num_boxes, class_weight, kind, giou).attach(logits, coords)


class Measured(NamedTuple):
    metrics: Tensor
    sums: Tensor  # [3, L]
    for_backward: tuple[Tensor, ...]  # the sums' divisors, then their slopes

    def attach(self, logits: Tensor, coords: Tensor) -> SetLoss:
        """As a function of the predictions, for autograd."""
        return SetLoss(_Terms.apply(logits, coords, self.sums, *self.for_backward), self.metrics)


def measure(
    logits: Tensor,
    coords: Tensor,
    targets: Targets,
    pairs: Pairs,
    status: Tensor | None,
    num_boxes: Tensor | None,
    class_weight: Tensor | None,
    kind: ClassLoss,
    giou: bool,
    probabilities: Tensor | None = None,
) -> Measured:
    """Of detached predictions. A caller who has the logits' softmax may give it up as `probabilities`."""
    logits, coords = logits.float(), coords.float()
    if num_boxes is None:
        num_boxes = targets.counts.expand(pairs.groups, -1).sum(dtype=torch.float32).clamp_min_(1)
    query = pairs.query.expand(-1, -1, -1, 4)
    boxes, iou = _box_terms(coords.gather(2, query), pairs, giou)
    if class_weight is None:
        own = _sigmoid_terms(logits, pairs, iou, num_boxes, kind)
    else:
        probabilities = logits.softmax(3) if probabilities is None else probabilities
        own = _softmax_terms(logits, probabilities, pairs, class_weight, kind)

    poison = _poison(logits, coords, targets, kind, giou)
    if status is not None:
        poison.masked_fill_(status.any((1, 2)), torch.nan)
    per_box = poison + num_boxes
    divisors = torch.stack([poison + own.divisor, per_box, per_box])
    sums = torch.cat([own.loss.sum(_PER_LAYER).unsqueeze(0), boxes.select(1, 0).sum((2, 3, 4))])

    right, matched = [flags.sum(_PER_LAYER, dtype=torch.float32) for flags in (own.is_right, ~pairs.unmatched)]
    class_error = constant((100,), logits.device).addcdiv(right, matched.clamp_min_(1), value=-100)
    metrics = torch.stack([class_error, cardinality_error(own.is_object, targets.counts)])
    return Measured(metrics, sums, (divisors, own.slopes, own.row_slopes, boxes, query, poison))


class _Terms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, coords: Tensor, sums: Tensor, divisors: Tensor, *slopes: Tensor) -> Tensor:
        ctx.save_for_backward(divisors, *slopes)
        return sums / divisors

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_terms: Tensor) -> tuple[Tensor | None, ...]:
        divisors, slopes, row_slopes, boxes, query, poison = ctx.saved_tensors
        layers, batch, queries, _ = slopes.shape
        by_class, by_l1, by_giou = (grad_terms / divisors).view(3, layers, 1, 1, 1).unbind()
        l1_slopes, giou_slopes = boxes.narrow(1, 1, 4).transpose(1, 5).squeeze(1).unbind()
        by_pair = (l1_slopes * by_l1).addcmul_(giou_slopes, by_giou)
        grad_coords = poison.view(layers, 1, 1, 1).expand(layers, batch, queries, 4).scatter_add(2, query, by_pair)
        return slopes * (row_slopes * by_class), grad_coords, *[None] * 7

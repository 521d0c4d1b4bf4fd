"""Cost, assignment and loss of a stack of layers, for the criterion and for patched models."""

import torch
from torch import Tensor

from fastdetr import ops
from fastdetr.losses.matcher import HungarianMatcher
from fastdetr.ops._library import check_predictions
from fastdetr.ops.linear_assignment import MAX_SIDE, solve
from fastdetr.ops.set_loss import loss_constants
from fastdetr.reference.class_loss import ClassLoss
from fastdetr.reference.match_cost import unmasked_cost
from fastdetr.reference.set_loss import Pairs, measure
from fastdetr.runtime.backends import current_backend, on_host, use_kernel
from fastdetr.structures.results import Assignment, SetLoss
from fastdetr.structures.targets import Targets


def matched_loss(
    matcher: HungarianMatcher,
    logits: Tensor,
    coords: Tensor,
    targets: Targets,
    key: str,
    kind: ClassLoss,
    class_weight: Tensor | None,
    num_boxes: Tensor | float | None,
) -> tuple[SetLoss, Assignment]:
    """Of predictions [L, B, Q, ...]."""
    boxes, focal = key == "boxes", matcher.class_cost == "focal"
    if not _takes_shortcut(matcher, logits, targets):
        assignment = matcher.assign(logits, coords, targets, key)
        options = kind.options()
        options.update(class_weight=class_weight, giou=boxes, num_boxes=num_boxes)
        return ops.set_loss(logits, coords, targets, assignment[0], status=assignment.status, **options), assignment

    # The same formulas, but checked once, with one softmax, and below autograd.
    check_predictions(logits, coords, targets)
    with torch._C._AutoDispatchBelowADInplaceOrView():
        targets.check(min(kind.object_classes(logits), logits.shape[3] - (not focal)), boxes=boxes)
        constants = loss_constants(logits, kind, boxes, class_weight, num_boxes)
        scores, places = logits.float(), coords.float()
        softmax = None if focal else scores.softmax(3)
        weights = matcher.cost_class, matcher.cost_bbox, matcher.cost_giou * boxes, matcher.alpha, matcher.gamma
        cost = unmasked_cost(scores if softmax is None else softmax, places, targets, focal, *weights)
        cost = matcher.by_group(cost.transpose(2, 3))
        counts = targets.counts.unsqueeze(1).expand(cost.shape[:3])
        compiled = use_kernel("linear_assignment", cost.device)
        chosen, status = solve(cost, counts, matcher.algorithm == "auction", compiled)
        pairs = Pairs.solved(chosen, targets, logits.shape[2])
        measured = measure(scores, places, targets, pairs, status, *constants, kind, boxes, softmax)
    return measured.attach(logits, coords), Assignment(chosen, status)


def _takes_shortcut(matcher: HungarianMatcher, logits: Tensor, targets: Targets) -> bool:
    return (
        on_host(logits)
        and current_backend() == "auto"
        and getattr(matcher.assign, "__func__", None) is HungarianMatcher.assign
        and max(logits.shape[2], targets.labels.shape[1]) <= MAX_SIDE
    )

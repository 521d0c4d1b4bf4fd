import numpy as np
import torch
from torch import Tensor

from fastdetr.structures.boxes import Overlap
from fastdetr.structures.targets import Targets

# On a CPU, all but the smallest problems take their real targets a few at a time, so that the temporaries stay
# in cache.
_PAIRS_PER_CPU_STEP = 1 << 16


def match_cost(logits: Tensor, coords: Tensor, targets: Targets, focal: bool, *weights: float) -> Tensor:
    """[L, B, Q, C] and [L, B, Q, 4] to target-major costs [L, B, T, Q], zero on the padding."""
    scores = logits if focal else logits.softmax(-1, dtype=torch.float32)
    targets = Targets(targets.labels.clamp(0, logits.shape[3] - 1), *targets.tensors()[1:])  # the loss reports these
    cost = unmasked_cost(scores, coords.float(), targets, focal, *weights)
    return cost.masked_fill_(targets.padding()[..., None], 0)


def unmasked_cost(
    scores: Tensor,
    coords: Tensor,
    targets: Targets,
    focal: bool,
    cost_class: float,
    cost_l1: float,
    cost_giou: float,
    alpha: float,
    gamma: float,
) -> Tensor:
    """With anything on the padding. `scores` are logits for the focal cost, and else probabilities."""
    layers, batch, queries, _ = scores.shape
    labels, capacity = targets.labels, targets.labels.shape[1]
    predicted, truth = coords.permute(3, 0, 1, 2).contiguous(), targets.coords.permute(2, 0, 1).contiguous()

    def cost_of(score: Tensor, source: Tensor, target: Tensor) -> Tensor:
        (centre, size), (other_centre, other_size) = source.chunk(2), target.chunk(2)
        distance = (centre - other_centre).abs_()
        cost = torch.add(*(size - other_size).abs_().add_(distance).unbind()).mul_(cost_l1)
        cost.sub_(_focal_score(score.float(), alpha, gamma) if focal else score, alpha=cost_class)
        if cost_giou:
            overlap = Overlap.of(size, other_size, distance)
            cost.sub_(overlap.iou.sub_(overlap.slack), alpha=cost_giou)
        return cost

    counts = targets.counts.tolist() if scores.is_cpu else None
    # Picking out the real targets pays once there are many pairs, and sooner if many of them are padding.
    if counts is None or (2 * batch * capacity - sum(counts)) * layers * queries <= _PAIRS_PER_CPU_STEP // 2:
        score = scores.gather(3, labels.unsqueeze(1).expand(layers, -1, queries, -1)).transpose(2, 3)
        return cost_of(score, predicted.unsqueeze(3), truth.view(4, 1, batch, capacity, 1))
    cost, step = coords.new_empty(layers, batch * capacity, queries), max(_PAIRS_PER_CPU_STEP // (layers * queries), 1)
    real = [(image, image * capacity + index) for image, count in enumerate(counts) for index in range(count)]
    for first in range(0, len(real), step):
        image, slots = torch.from_numpy(np.array(real[first : first + step], np.int64).T.copy()).unbind()
        score = scores.transpose(2, 3)[:, image, labels.take(slots)]
        target = truth.view(4, 1, batch * capacity, 1).index_select(2, slots)
        cost.index_copy_(1, slots, cost_of(score, predicted.index_select(2, image), target))
    return cost.view(layers, batch, capacity, queries)


def _focal_score(logits: Tensor, alpha: float, gamma: float) -> Tensor:
    p, not_p = logits.sigmoid(), (-logits).sigmoid_()
    positive, negative = (not_p**gamma).mul_((p + 1e-8).log_()), (p**gamma).mul_((not_p + 1e-8).log_())
    return positive.lerp_(negative.neg_(), 1 - alpha)

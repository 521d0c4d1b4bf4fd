import torch
from torch import Tensor

from fastdetr.boxes import iou_and_giou
from fastdetr.structures import Targets

# On a CPU, targets are taken a few at a time so that the temporaries stay in cache.
_PAIRS_PER_CPU_STEP = 1 << 17


def match_cost(
    logits: Tensor,
    coords: Tensor,
    targets: Targets,
    focal: bool,
    cost_class: float,
    cost_l1: float,
    cost_giou: float,
    alpha: float,
    gamma: float,
) -> Tensor:
    """[L, B, Q, C] and [L, B, Q, 4] to target-major costs [L, B, T, Q], zero on the padding."""
    layers, batch, queries, classes = logits.shape
    cost = logits.new_zeros(layers, batch, targets.labels.shape[1], queries, dtype=torch.float32)
    scores = (logits if focal else logits.softmax(-1, dtype=torch.float32)).transpose(2, 3)
    predicted = coords.float().permute(3, 0, 1, 2).contiguous()
    real = targets.real().nonzero()
    step = _PAIRS_PER_CPU_STEP // max(layers * queries, 1) if logits.is_cpu else len(real)
    for chunk in real.split(max(step, 1)):
        image, index = chunk.unbind(1)
        labels = targets.labels[image, index]
        known_labels = labels.clamp(0, classes - 1)
        score = scores[:, image, known_labels].float()
        source = predicted.index_select(2, image)
        target = targets.coords[image, index].T.contiguous()[:, None, :, None]

        pair_cost = (source - target).abs_().sum(0).mul_(cost_l1)
        pair_cost.add_(_focal_cost(score, alpha, gamma) if focal else -score, alpha=cost_class)
        if cost_giou:
            pair_cost.sub_(iou_and_giou(source, target)[1], alpha=cost_giou)
        cost[:, image, index] = pair_cost.add_(torch.where(labels == known_labels, 0, torch.nan)[:, None])
    return cost


def _focal_cost(logits: Tensor, alpha: float, gamma: float) -> Tensor:
    p, not_p = logits.sigmoid(), (-logits).sigmoid()
    return (1 - alpha) * p**gamma * (not_p + 1e-8).log() - alpha * not_p**gamma * (p + 1e-8).log()

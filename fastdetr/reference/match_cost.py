import torch
from torch import Tensor

from fastdetr.boxes import iou_and_giou
from fastdetr.structures import Targets

# On a CPU, all but the smallest problems take their real targets a few at a time, so that the temporaries stay
# in cache.
_PAIRS_PER_CPU_STEP = 1 << 16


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
    scores = (logits if focal else logits.softmax(-1, dtype=torch.float32)).transpose(2, 3)
    predicted, truth = coords.float().permute(3, 0, 1, 2).contiguous(), targets.coords.permute(2, 0, 1)
    labels, real = targets.labels.clamp(0, classes - 1), targets.real()  # the set loss reports a bad label

    def cost_of(score: Tensor, source: Tensor, target: Tensor) -> Tensor:
        gaps = (source - target).abs_()
        cost = gaps.sum(0).mul_(cost_l1)
        cost.sub_(_focal_score(score.float(), alpha, gamma) if focal else score, alpha=cost_class)
        return cost.sub_(iou_and_giou(source, target, gaps)[1], alpha=cost_giou) if cost_giou else cost

    if not logits.is_cpu or layers * labels.numel() * queries <= _PAIRS_PER_CPU_STEP // 2:
        score = scores.gather(2, labels[..., None].expand(layers, -1, -1, queries))
        cost = cost_of(score, predicted[:, :, :, None], truth.contiguous()[:, None, :, :, None])
        return cost.masked_fill_(~real[..., None], 0)
    cost = logits.new_zeros(layers, batch, labels.shape[1], queries, dtype=torch.float32)
    for chunk in real.nonzero().split(max(_PAIRS_PER_CPU_STEP // (layers * queries), 1)):
        image, index = chunk.unbind(1)
        score, target = scores[:, image, labels[image, index]], truth[:, image, index].contiguous()
        cost[:, image, index] = cost_of(score, predicted.index_select(2, image), target[:, None, :, None])
    return cost


def _focal_score(logits: Tensor, alpha: float, gamma: float) -> Tensor:
    p, not_p = logits.sigmoid(), (-logits).sigmoid()
    return alpha * not_p**gamma * (p + 1e-8).log() - (1 - alpha) * p**gamma * (not_p + 1e-8).log()

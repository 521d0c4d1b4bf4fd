import torch
from torch import Tensor

from fastdetr.reference.class_loss import ClassLoss, sigmoid_loss

_LOGITS_PER_CPU_STEP = 1 << 20


def focal_loss(logits: Tensor, labels: Tensor, alpha: float, gamma: float) -> Tensor:
    classes, kind = logits.shape[2], ClassLoss.named("focal", alpha, gamma)
    counted = torch.where(labels >= classes, torch.nan, (labels >= -1).float())
    # On a CPU, pieces that fit in cache are several times as fast as the whole.
    step = max(1, _LOGITS_PER_CPU_STEP // max(len(logits) * classes, 1) if logits.is_cpu else logits.shape[1])
    pieces = zip(logits.split(step, 1), labels.clamp(max=classes - 1).split(step, 1), strict=True)
    return (torch.cat([sigmoid_loss(part.float(), own, None, kind) for part, own in pieces], 1) * counted).sum(1)

import torch
from torch import Tensor

from fastdetr.reference.class_loss import ClassLoss, sigmoid_loss


def focal_loss(logits: Tensor, labels: Tensor, alpha: float, gamma: float) -> Tensor:
    classes, kind = logits.shape[2], ClassLoss.named("focal", alpha, gamma)
    counted = torch.where(labels >= classes, torch.nan, (labels >= -1).float())
    return (sigmoid_loss(logits.float(), labels.clamp(max=classes - 1), None, kind) * counted).sum(1)

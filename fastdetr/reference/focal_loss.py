import torch
from torch import Tensor

from fastdetr.reference.class_loss import ClassLoss, sigmoid_loss, with_slopes


def focal_loss(logits: Tensor, labels: Tensor, alpha: float, gamma: float) -> Tensor:
    classes, kind, labels = logits.shape[2], ClassLoss.named("focal", alpha, gamma), labels[..., None]
    counted = torch.where(labels >= classes, torch.nan, (labels >= -1).float())
    terms = sigmoid_loss(logits.detach().float(), labels.clamp(0, classes - 1), labels >= 0, None, kind)
    return (with_slopes(logits, *terms) * counted).sum((1, 2))

"""Classification losses from integer labels, one value per row of logits."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SOFTMAX_LOSSES = ("cross_entropy", "softmax_focal")  # their last class is no-object
SIGMOID_LOSSES = ("focal", "varifocal", "iou_bce")


class ClassLoss(NamedTuple):
    name: str
    alpha: float
    gamma: float

    @classmethod
    def named(cls, name: str, alpha: float | None = None, gamma: float = 2.0) -> "ClassLoss":
        if name not in SOFTMAX_LOSSES + SIGMOID_LOSSES:
            raise ValueError(f"class_loss must be one of {', '.join(SOFTMAX_LOSSES + SIGMOID_LOSSES)}, got {name!r}")
        return cls(name, (0.75 if name == "varifocal" else 0.25) if alpha is None else alpha, gamma)

    @property
    def is_softmax(self) -> bool:
        return self.name in SOFTMAX_LOSSES

    def object_classes(self, logits: Tensor) -> int:
        return logits.shape[-1] - int(self.is_softmax)


def softmax_loss(logits: Tensor, labels: Tensor, kind: ClassLoss) -> Tensor:
    """Before class weights. `labels` [...] is -1 for no object."""
    surprise = -logits.log_softmax(-1).gather(-1, (labels % logits.shape[-1])[..., None])[..., 0]
    return surprise * (1 - (-surprise).exp()) ** kind.gamma if kind.name == "softmax_focal" else surprise


def sigmoid_loss(logits: Tensor, labels: Tensor, iou: Tensor | None, kind: ClassLoss) -> Tensor:
    """Summed over classes. `labels` [...] is -1 for no object; `iou` [...] is a constant."""
    column = labels.clamp(min=0)[..., None]
    at_label = logits.gather(-1, column)[..., 0]
    own_loss = torch.where(labels >= 0, _positive(at_label, iou, kind), _negative(at_label, kind))
    return _negative(logits, kind).scatter_(-1, column, own_loss[..., None]).sum(-1)


def binary_loss(logits: Tensor, truth: Tensor, kind: ClassLoss) -> Tensor:
    """The focal loss of each entry, for `truth` of zeros and ones. The positive class mirrors the negative."""
    weight = 1 + truth * (kind.alpha / (1 - kind.alpha) - 1)
    return weight * _negative(logits * (1 - 2 * truth), kind)


def _negative(logits: Tensor, kind: ClassLoss) -> Tensor:
    p = (logits.detach() if kind.name == "varifocal" else logits).sigmoid()
    weight = {"focal": 1 - kind.alpha, "varifocal": kind.alpha, "iou_bce": 1.0}[kind.name]
    return weight * p**kind.gamma * F.softplus(logits)


def _positive(logits: Tensor, iou: Tensor | None, kind: ClassLoss) -> Tensor:
    if kind.name == "focal" or iou is None:
        return kind.alpha * (-logits).sigmoid() ** kind.gamma * F.softplus(-logits)
    if kind.name == "varifocal":
        return iou * (F.softplus(logits) - iou * logits)
    goal = (logits.detach().sigmoid() ** kind.alpha * iou ** (1 - kind.alpha)).clamp(min=0.01)
    return F.softplus(logits) - goal * logits

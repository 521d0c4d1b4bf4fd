"""Classification losses from integer labels, one value per row of logits."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SOFTMAX_LOSSES = ("cross_entropy", "softmax_focal")  # their last class is no-object
SIGMOID_LOSSES = ("focal", "varifocal", "iou_bce")
_LOGITS_PER_CPU_STEP = 1 << 17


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
    # On a CPU, pieces that fit in cache are several times as fast as the whole.
    if logits.is_cpu and logits.numel() > 2 * _LOGITS_PER_CPU_STEP and not torch.compiler.is_compiling():
        rows = max(1, _LOGITS_PER_CPU_STEP // logits.shape[-1])
        as_negatives = torch.cat([_negative(part, kind).sum(1) for part in logits.flatten(0, -2).split(rows)]).view(
            labels.shape
        )
    else:
        as_negatives = _negative(logits, kind).sum(-1)
    at_label = logits.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    is_object = labels >= 0
    weight = {"focal": 1 - kind.alpha, "varifocal": kind.alpha, "iou_bce": 1.0}[kind.name]
    return (as_negatives - _negative(at_label, kind) * is_object) * weight + _positive(at_label, iou, kind) * is_object


def binary_loss(logits: Tensor, truth: Tensor, kind: ClassLoss) -> Tensor:
    """The focal loss of each entry, for `truth` of zeros and ones. The positive class mirrors the negative."""
    return (1 - kind.alpha + truth * (2 * kind.alpha - 1)) * _negative(logits * (1 - 2 * truth), kind)


def _negative(logits: Tensor, kind: ClassLoss) -> Tensor:
    """Before its constant weight."""
    p = (logits.detach() if kind.name == "varifocal" else logits).sigmoid()
    return p**kind.gamma * F.softplus(logits)


def _positive(logits: Tensor, iou: Tensor | None, kind: ClassLoss) -> Tensor:
    if kind.name == "focal" or iou is None:
        return kind.alpha * (-logits).sigmoid() ** kind.gamma * F.softplus(-logits)
    if kind.name == "varifocal":
        return iou * (F.softplus(logits) - iou * logits)
    goal = (logits.detach().sigmoid() ** kind.alpha * iou ** (1 - kind.alpha)).clamp(min=0.01)
    return F.softplus(logits) - goal * logits

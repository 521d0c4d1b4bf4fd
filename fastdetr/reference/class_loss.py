"""Classification losses from integer labels, one value per row of logits."""

from typing import Any, NamedTuple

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
    as_negatives, at_label = _Negatives.apply(logits, labels.clamp(min=0)[..., None], kind)
    is_object = labels >= 0
    weight = {"focal": 1 - kind.alpha, "varifocal": kind.alpha, "iou_bce": 1.0}[kind.name]
    return (as_negatives - _as_negative(at_label, kind) * is_object) * weight + _positive(
        at_label, iou, kind
    ) * is_object


def binary_loss(logits: Tensor, truth: Tensor, kind: ClassLoss) -> Tensor:
    """The focal loss of each entry, for `truth` of zeros and ones. The positive class mirrors the negative."""
    return (1 - kind.alpha + truth * (2 * kind.alpha - 1)) * _as_negative(logits * (1 - 2 * truth), kind)


def _as_negative(logits: Tensor, kind: ClassLoss) -> Tensor:
    return _Negatives.apply(logits[..., None], None, kind)[0]


class _Negatives(torch.autograd.Function):
    """The sum of p^gamma softplus(x) over the last dimension; varifocal holds the first factor constant.

    Nearly every logit is a negative, so this is most of a sigmoid loss's time. Autograd would keep four
    full-size tensors; this keeps only the slope, and on a CPU works in pieces that stay in cache. It also
    picks each row's logit at `column`, so that both gradients share one tensor.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, column: Tensor | None, kind: ClassLoss) -> tuple[Tensor, Tensor | None]:
        gamma, constant_focus = kind.gamma, kind.name == "varifocal"
        rows = logits.reshape(-1, logits.shape[-1])
        in_pieces = logits.is_cpu and not torch.compiler.is_compiling()
        pieces = rows.split(max(1, _LOGITS_PER_CPU_STEP // rows.shape[1])) if in_pieces else [rows]
        sums, slopes, first = [], torch.empty_like(rows), 0
        for x in pieces:
            not_p = (-x).sigmoid_()
            p, softplus = 1 - not_p, not_p.clamp(min=1e-30).log_().neg_().clamp_(min=x)
            focus = p**gamma
            slope = p if constant_focus else p.addcmul_(not_p, softplus, value=gamma)
            slopes[first : first + len(x)] = slope.mul_(focus)
            sums.append(focus.mul_(softplus).sum(1))
            first += len(x)
        ctx.save_for_backward(slopes.view(logits.shape), column)
        return torch.cat(sums).view(logits.shape[:-1]), None if column is None else logits.gather(-1, column)[..., 0]

    @staticmethod
    def backward(ctx: Any, grad_sums: Tensor, grad_picked: Tensor) -> tuple[Tensor | None, ...]:
        slopes, column = ctx.saved_tensors
        grad = slopes * grad_sums[..., None]
        return grad if column is None else grad.scatter_add_(-1, column, grad_picked[..., None]), None, None


def _positive(logits: Tensor, iou: Tensor | None, kind: ClassLoss) -> Tensor:
    if kind.name == "focal" or iou is None:
        return kind.alpha * (-logits).sigmoid() ** kind.gamma * F.softplus(-logits)
    if kind.name == "varifocal":
        return iou * (F.softplus(logits) - iou * logits)
    goal = (logits.detach().sigmoid() ** kind.alpha * iou ** (1 - kind.alpha)).clamp(min=0.01)
    return F.softplus(logits) - goal * logits

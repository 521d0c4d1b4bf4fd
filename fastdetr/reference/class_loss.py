"""Classification losses from integer labels, one value per row of logits, each with its derivative.

Autograd would keep several tensors of the logits' size and pass over each again; this keeps one.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastdetr.runtime.backends import on_host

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

    def options(self) -> dict[str, Any]:
        """As keywords of `ops.set_loss`."""
        return {"class_loss": self.name, "alpha": self.alpha, "gamma": self.gamma}

    def object_classes(self, logits: Tensor) -> int:
        return logits.shape[-1] - int(self.is_softmax)


def softmax_loss(
    logits: Tensor, probabilities: Tensor, column: Tensor, p: Tensor, weights: Tensor, kind: ClassLoss
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's weighted loss [..., 1], and its slopes as two factors; the first overwrites `probabilities`.

    Per row, `column` is the right class and `p` its probability.
    """
    if on_host(logits) and p.numel() and float(p.min()) > 1e-30:
        loss = p.log().neg_()
    else:  # p may have underflowed
        loss = logits.log_softmax(-1).gather(-1, column).neg_()
    not_p = p - 1
    slopes = probabilities.scatter_(-1, column, not_p)
    if kind.name == "cross_entropy":
        return loss.mul_(weights), slopes, weights
    focus = weights * not_p.neg_().clamp_(min=1e-37) ** kind.gamma
    return focus * loss, slopes, focus * (1 + kind.gamma * p * loss / not_p)


def sigmoid_loss(
    logits: Tensor, column: Tensor, is_object: Tensor, iou: Tensor | None, kind: ClassLoss
) -> tuple[Tensor, Tensor]:
    """Each row's loss summed over classes [..., 1], and its slopes. All else is per row, [..., 1]."""
    weight = {"focal": 1 - kind.alpha, "varifocal": kind.alpha, "iou_bce": 1.0}[kind.name]
    loss, slopes = _negatives(logits, weight, kind)
    at_label = logits.gather(-1, column)
    (own, own_slope), (counted, counted_slope) = _positive(at_label, iou, kind), _negatives(at_label, weight, kind)
    slopes.scatter_add_(-1, column, own_slope.sub_(counted_slope).mul_(is_object))
    return loss.addcmul_(own.sub_(counted), is_object), slopes


def _negatives(logits: Tensor, weight: float, kind: ClassLoss) -> tuple[Tensor, Tensor]:
    """The sum of weight p^gamma softplus(x) over each row, and its slopes; varifocal holds p^gamma constant.

    Nearly every logit is a negative, so this is most of a sigmoid loss's time. On a CPU it works in
    pieces that stay in cache.
    """
    rows = logits.reshape(-1, logits.shape[-1])
    slopes, zero, sums = rows.new_empty(rows.shape), rows.new_zeros(()), []
    step = max(1, _LOGITS_PER_CPU_STEP // rows.shape[1] if on_host(logits) else len(rows))
    for x, out in zip(rows.split(step), slopes.split(step), strict=True):
        p, not_p, log_not_p = _sigmoid_parts(x)
        focus = p**kind.gamma
        slope = p if kind.name == "varifocal" else p.addcmul_(not_p, log_not_p, value=-kind.gamma)
        torch.addcmul(zero, slope, focus, value=weight, out=out)
        sums.append(focus.mul_(log_not_p).sum(1))
    return torch.cat(sums).mul_(-weight).view(*logits.shape[:-1], 1), slopes.view(logits.shape)


def _sigmoid_parts(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """p, 1 - p and log(1 - p). On a CPU, softplus and logsigmoid each take several times as long as all of this."""
    negated = -logits
    not_p = negated.sigmoid()
    return 1 - not_p, not_p, not_p.clamp(min=1e-30).log_().clamp_max_(negated)


def _positive(logits: Tensor, iou: Tensor | None, kind: ClassLoss) -> tuple[Tensor, Tensor]:
    if kind.name == "focal" or iou is None:  # it mirrors the negative
        loss, slope = _negatives(-logits, kind.alpha, kind)
        return loss, slope.neg_()
    p, _, log_not_p = _sigmoid_parts(logits)
    if kind.name == "varifocal":
        return -iou * (log_not_p + iou * logits), iou * (p - iou)
    # Not from p, which is too coarse near zero for a root to be taken.
    goal = (logits.sigmoid() ** kind.alpha * iou ** (1 - kind.alpha)).clamp_(min=0.01)
    return -log_not_p - goal * logits, p - goal


def binary_loss(logits: Tensor, truth: Tensor, kind: ClassLoss) -> Tensor:
    """The focal loss of each entry, for `truth` of zeros and ones. The positive class mirrors the negative."""
    mirrored = (logits * (1 - 2 * truth))[..., None]
    loss = with_slopes(mirrored, *_negatives(mirrored.detach(), 1, kind))[..., 0]
    return (1 - kind.alpha + truth * (2 * kind.alpha - 1)) * loss


def with_slopes(logits: Tensor, loss: Tensor, slopes: Tensor) -> Tensor:
    """Each row's `loss` [..., 1], as a function of `logits` for autograd."""
    return _WithSlopes.apply(logits, loss, slopes)


class _WithSlopes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, loss: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(slopes)
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * grad_loss, None, None

"""Classification losses on a CPU, with their slopes in closed form.

Autograd would keep several tensors of the logits' size and pass over each again. These keep one, and so have no
second derivative.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastdetr.reference import class_loss as reference
from fastdetr.reference.class_loss import ClassLoss

_LOGITS_THAT_FIT_IN_CACHE = 1 << 17
_SMALLEST_PROBABILITY = 1e-30


class _WithSlopes(torch.autograd.Function):
    """Presents each row's loss [...] to autograd as a function of its logits [..., C], given the slopes."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, loss: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(slopes)
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, None, None]:
        (slopes,) = ctx.saved_tensors
        return slopes * grad_loss[..., None], None, None


def cross_entropy(logits: Tensor, classes: Tensor) -> Tensor:
    """Returns each row's loss [...], from logits [..., C] and its right class [...]."""
    column = classes[..., None]
    probabilities = logits.detach().softmax(-1)
    p = probabilities.gather(-1, column)
    if not (p > _SMALLEST_PROBABILITY).all():  # too small to take the logarithm of
        return reference.softmax_loss(logits, classes, ClassLoss.named("cross_entropy"))
    slopes = probabilities.scatter_(-1, column, p - 1)
    return _WithSlopes.apply(logits, -p.log().squeeze(-1), slopes)


def sigmoid_loss(logits: Tensor, labels: Tensor, quality: Tensor | float, kind: ClassLoss) -> Tensor:
    """Returns each row's loss [...], summed over the classes of logits [..., C].

    A row with a negative label [...] has no class. `quality` [...] is as in the reference.
    """
    rows = logits.detach().reshape(-1, logits.shape[-1])
    loss, slopes = _as_negatives(rows, kind)

    # Few logits are positives, so the plain formula corrects those.
    row = (labels.flatten() >= 0).nonzero().squeeze(1)
    column = labels.flatten()[row]
    at_labels = rows[row, column]
    if isinstance(quality, Tensor):
        quality = quality.flatten()[row]
    positive_loss, positive_slopes = _as_positives(at_labels, quality, kind)
    loss[row] += positive_loss - _as_negatives(at_labels[:, None], kind)[0]
    slopes[row, column] = positive_slopes
    return _WithSlopes.apply(logits, loss.view(labels.shape), slopes.view(logits.shape))


def _as_positives(logits: Tensor, quality: Tensor | float, kind: ClassLoss) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False), torch.enable_grad():
        leaf = logits.clone().requires_grad_()
        loss = reference.sigmoid_loss(leaf, torch.ones_like(leaf, dtype=torch.bool), quality, kind)
        (slopes,) = torch.autograd.grad(loss.sum(), leaf)
    return loss.detach(), slopes


def _as_negatives(rows: Tensor, kind: ClassLoss) -> tuple[Tensor, Tensor]:
    """Each row's sum of weight * p^gamma * softplus(x), and its slopes, in pieces that stay in cache."""
    weight = {"focal": 1 - kind.alpha, "iou_bce": 1.0}.get(kind.name, kind.alpha)
    focus_is_constant = kind.name in ("varifocal", "mal")
    sums = rows.new_empty(len(rows))
    slopes = rows.new_empty(rows.shape)
    step = max(1, _LOGITS_THAT_FIT_IN_CACHE // rows.shape[1])
    for logits, own_sums, own_slopes in zip(rows.split(step), sums.split(step), slopes.split(step), strict=True):
        # On a CPU, softplus and logsigmoid each take several times as long as these lines.
        negated = -logits
        not_p = negated.sigmoid()
        p = 1 - not_p
        log_not_p = not_p.clamp(min=_SMALLEST_PROBABILITY).log_().clamp_max_(negated)
        focus = p.pow(kind.gamma).mul_(weight)
        slope = p if focus_is_constant else p.addcmul_(not_p, log_not_p, value=-kind.gamma)
        torch.mul(slope, focus, out=own_slopes)
        torch.sum(focus.mul_(log_not_p), 1, out=own_sums)
    return -sums, slopes

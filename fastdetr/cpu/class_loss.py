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
from fastdetr.reference.set_loss import row_losses
from fastdetr.runtime.installation import cpu_instruction_set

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
    if logits.dtype != torch.float32 or not cpu_instruction_set():
        return row_losses(logits, labels, quality, None, kind)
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
    """Each row's loss if none of its logits is a label, and the slopes. See csrc/sigmoid_loss/negatives.h."""
    from fastdetr import _native

    rows = rows.contiguous()
    sums = rows.new_empty(len(rows))
    slopes = torch.empty_like(rows)
    _native.score_negatives(
        logits=rows.data_ptr(),
        sums=sums.data_ptr(),
        slopes=slopes.data_ptr(),
        rows=rows.shape[0],
        classes=rows.shape[1],
        weight={"focal": 1 - kind.alpha, "iou_bce": 1.0}.get(kind.name, kind.alpha),
        gamma=kind.gamma,
        focus_is_constant=kind.name in ("varifocal", "mal"),
        threads=torch.get_num_threads(),
        instruction_set=cpu_instruction_set(),
    )
    return sums, slopes

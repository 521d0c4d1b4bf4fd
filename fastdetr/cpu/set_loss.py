"""The set loss on a CPU: the reference, with a tuned class loss, which is most of its time."""

from torch import Tensor

from fastdetr.cpu import class_loss
from fastdetr.reference import set_loss as reference
from fastdetr.reference.class_loss import ClassLoss


def set_loss(inputs: reference.Inputs) -> tuple[Tensor, Tensor]:
    """Gives the reference's result."""
    return reference.set_loss(inputs, _row_losses)


def _row_losses(
    logits: Tensor, labels: Tensor, quality: Tensor | float, class_weight: Tensor | None, kind: ClassLoss
) -> Tensor:
    if not kind.is_softmax:
        return class_loss.sigmoid_loss(logits, labels, quality, kind)
    if kind.name != "cross_entropy" or class_weight is None:
        return reference.row_losses(logits, labels, quality, class_weight, kind)
    classes = reference.with_no_object(labels, logits)
    return class_weight.take(classes) * class_loss.cross_entropy(logits, classes)

"""RetinaNet's classification loss on a CPU."""

from torch import Tensor

from fastdetr.cpu.class_loss import sigmoid_loss
from fastdetr.reference.class_loss import ClassLoss
from fastdetr.reference.focal_loss import Inputs, anchor_weights
from fastdetr.reference.precision import at_least_fp32


def focal_loss(inputs: Inputs) -> Tensor:
    """Gives the reference's result, for labels that are known to be in range."""
    kind = ClassLoss("focal", inputs.alpha, inputs.gamma)
    per_anchor = sigmoid_loss(at_least_fp32(inputs.logits), inputs.labels, 1.0, kind)
    return (per_anchor * anchor_weights(inputs)).sum(1)

"""The classification losses of the DETR family."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

SOFTMAX_LOSSES = ("cross_entropy", "softmax_focal")  # their last class is no-object
# Sigmoid losses whose target depends on the pair's IoU.
IOU_LOSSES = ("varifocal", "varifocal_undetached", "iou_bce", "mal")
CLASS_LOSSES = (*SOFTMAX_LOSSES, "focal", *IOU_LOSSES)
_DEFAULT_ALPHA = {"varifocal": 0.75, "varifocal_undetached": 0.75, "mal": 1.0}
_DEFAULT_GAMMA = {"mal": 1.5}
_TINY = 1e-37  # keeps the slope of a power finite at zero


class ClassLoss(NamedTuple):
    """A classification loss and its two parameters."""

    name: str
    alpha: float
    gamma: float

    @classmethod
    def named(cls, name: str, alpha: float | None = None, gamma: float | None = None) -> Self:
        """Checks the name and the parameters. A parameter that is None takes the value from the loss's paper."""
        if name not in CLASS_LOSSES:
            raise ValueError(f"class_loss must be one of {', '.join(CLASS_LOSSES)}, got {name!r}")
        if alpha is None:
            alpha = _DEFAULT_ALPHA.get(name, 0.25)
        if gamma is None:
            gamma = _DEFAULT_GAMMA.get(name, 2.0)
        is_share = name in ("focal", "iou_bce")
        if not (alpha >= 0 and gamma >= 0) or (is_share and alpha > 1):
            allowed = "within [0, 1]" if is_share else "at least 0"
            raise ValueError(f"the {name} loss needs alpha {allowed} and gamma at least 0, got {alpha} and {gamma}")
        return cls(name, float(alpha), float(gamma))

    @property
    def is_softmax(self) -> bool:
        """Whether the logits end with a no-object class."""
        return self.name in SOFTMAX_LOSSES

    def object_classes(self, logits: Tensor) -> int:
        """The number of classes that a target may have, for logits [..., C]."""
        return logits.shape[-1] - int(self.is_softmax)


def softmax_loss(logits: Tensor, classes: Tensor, kind: ClassLoss) -> Tensor:
    """Returns each row's loss [...], from logits [..., C] and its right class [...]."""
    negative_log_likelihood = -logits.log_softmax(-1).gather(-1, classes[..., None]).squeeze(-1)
    if kind.name == "cross_entropy":
        return negative_log_likelihood
    p = (-negative_log_likelihood).exp()
    return (1 - p).clamp(min=_TINY) ** kind.gamma * negative_log_likelihood


def sigmoid_loss(logits: Tensor, is_label: Tensor, quality: Tensor | float, kind: ClassLoss) -> Tensor:
    """Returns the loss of each logit.

    Args:
        logits: Of any shape.
        is_label: Boolean, True at the class of a matched query. It broadcasts to the logits, as `quality` does.
        quality: The pair's detached IoU, or for the focal loss its target, which is usually 1.
        kind: Any loss but the softmax ones.
    """
    quality = is_label.to(logits.dtype) * quality
    if kind.name == "focal":
        return focal_loss(logits, quality, kind.alpha, kind.gamma)
    p = logits.sigmoid()
    if kind.name == "varifocal":
        target = quality
        weight = torch.where(is_label, quality, kind.alpha * p.detach() ** kind.gamma)
    elif kind.name == "varifocal_undetached":
        target = quality
        weight = torch.where(is_label, quality, kind.alpha * p.clamp(min=_TINY) ** kind.gamma)
    elif kind.name == "mal":
        target = torch.where(is_label, quality**kind.gamma, 0)
        weight = torch.where(is_label, 1, kind.alpha * p.detach() ** kind.gamma)
    else:
        blend = p.detach() ** kind.alpha * quality ** (1 - kind.alpha)
        target = torch.where(is_label, blend.clamp(min=0.01), 0)
        weight = torch.where(is_label, 1, p.clamp(min=_TINY) ** kind.gamma)
    return weight * F.binary_cross_entropy_with_logits(logits, target, reduction="none")


def focal_loss(logits: Tensor, target: Tensor, alpha: float, gamma: float) -> Tensor:
    """Returns the sigmoid focal loss (Lin et al., 2017) of each logit, for targets of its shape within [0, 1]."""
    p = logits.sigmoid()
    error = p * (1 - target) + (1 - p) * target
    balance = alpha * target + (1 - alpha) * (1 - target)
    cross_entropy = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    return balance * error.clamp(min=_TINY) ** gamma * cross_entropy

"""RetinaNet's classification loss, without its one-hot targets."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from fastdetr.cpu import focal_loss as cpu
from fastdetr.ops.machinery.library import differentiable, launched_by
from fastdetr.ops.machinery.samples import Draw, Sample
from fastdetr.ops.machinery.validation import KERNEL_DTYPES, check_same_device, unsupported_dtype, with_one_leading_dim
from fastdetr.ops.registry import Op
from fastdetr.reference import focal_loss as reference
from fastdetr.reference.class_loss import ClassLoss
from fastdetr.reference.focal_loss import IGNORED, Inputs
from fastdetr.runtime.backends import on_host

_MOST_LOGITS_PER_IMAGE = 2**31 - 2**16


def focal_loss(logits: Tensor, labels: Tensor, *, alpha: float = 0.25, gamma: float = 2.0) -> Tensor:
    """Computes the sigmoid focal loss, summed over anchors and classes.

    Args:
        logits: [..., A, C].
        labels: Integers [..., A]: a class, -1 for background or -2 to ignore the anchor. Any other value raises on
            the CPU, and gives NaN on a GPU.
        alpha: The weight of the positives. The negatives have 1 - alpha.
        gamma: The focusing exponent.

    Returns:
        fp32 [...].
    """
    if logits.dim() < 2 or labels.shape != logits.shape[:-1] or labels.is_floating_point() or logits.shape[-1] == 0:
        given = f"{tuple(logits.shape)} and {labels.dtype} {tuple(labels.shape)}"
        raise ValueError(f"logits and labels must be [..., A, C] and integers [..., A], got {given}")
    check_same_device(logits=logits, labels=labels)
    if on_host(labels) and labels.numel():
        for label in labels.aminmax():
            if not IGNORED <= int(label) < logits.shape[-1]:
                raise ValueError(f"label {int(label)} is outside 0..{logits.shape[-1] - 1}, and is not -1 or -2")
    kind = ClassLoss.named("focal", alpha, gamma)
    inputs = Inputs(with_one_leading_dim(logits, 2), with_one_leading_dim(labels, 1).long(), kind.alpha, kind.gamma)
    return OP(inputs).view(logits.shape[:-2])


def _declines(inputs: Inputs) -> str | None:
    if inputs.logits.shape[1] * inputs.logits.shape[2] > _MOST_LOGITS_PER_IMAGE:
        return "it takes under 2^31 logits an image"
    return unsupported_dtype(inputs.logits)


@launched_by("focal_loss", "fastdetr.kernels.focal_loss.forward")
def _forward(inputs: Inputs) -> Tensor:
    return inputs.logits.new_empty(inputs.logits.shape[0], dtype=torch.float32)


@launched_by("focal_loss_backward", "fastdetr.kernels.focal_loss.backward")
def _backward(inputs: Inputs, grad_sums: Tensor) -> Tensor:
    return inputs.logits.new_empty(inputs.logits.shape)


def _sample(draw: Draw, *, dtype: torch.dtype, anchors: int) -> Inputs:
    logits = 3 * draw.normal(2, draw.length(anchors), 91, dtype=dtype)
    return Inputs(logits, draw.integers(*logits.shape[:2], low=IGNORED, high=12), alpha=0.25, gamma=2.0)


def _samples() -> Iterator[Sample]:
    for dtype in KERNEL_DTYPES:
        yield Sample("positive, background and ignored anchors", partial(_sample, dtype=dtype, anchors=50), dtype)
    yield Sample("RetinaNet", partial(_sample, dtype=torch.bfloat16, anchors=200_000), torch.bfloat16, large=True)


OP: Op[Inputs, Tensor] = Op(
    name="focal_loss",
    reference=reference.focal_loss,
    kernel=differentiable(_forward, _backward, outputs=["sums"], gradients=["logits"]),
    cpu=cpu.focal_loss,
    samples=_samples,
    gradients=("logits",),
    declines=_declines,
)

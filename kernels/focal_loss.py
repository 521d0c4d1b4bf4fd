"""The sigmoid focal loss from integer labels, in one pass over the logits each way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdetr.reference.focal_loss import Inputs

from .class_loss import sigmoid_loss
from .launching import ceil_div, contiguous

_BLOCK = 1024


@triton.jit(do_not_specialize=["rows"])
def focal_loss_kernel(
    Logits: tl.tensor, Labels: tl.tensor, GradSums: tl.tensor, Out: tl.tensor,
    rows: tl.tensor, alpha: tl.tensor, gamma: tl.tensor, CLASSES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes BLOCK consecutive logits of one image, so no lane idles whatever CLASSES is.
    Out gets their summed loss or, given GradSums, their gradient."""
    blocks = tl.cdiv(rows * CLASSES, BLOCK)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    entry = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = entry < rows * CLASSES
    offsets = image * rows * CLASSES + entry
    label = tl.load(Labels + image * rows + entry // CLASSES, inside, -2)
    logits = tl.load(Logits + offsets, inside, 0.0).to(tl.float32)
    loss, slope = sigmoid_loss(logits, label == entry % CLASSES, 1.0, alpha, gamma, "focal")
    counted = tl.where((label >= CLASSES) | (label < -2), float("nan"), (label >= -1).to(tl.float32))
    if GradSums is None:
        tl.store(Out + tl.program_id(0), tl.sum(loss * counted))
    else:
        tl.store(Out + offsets, slope * counted * tl.load(GradSums + image), inside)


def _launch(inputs: Inputs, grad_sums: Tensor | None, out: Tensor) -> None:
    images, rows, classes = inputs.logits.shape
    tensors = contiguous(inputs.logits, inputs.labels, grad_sums)
    focal_loss_kernel[(images * ceil_div(rows * classes, _BLOCK),)](
        *tensors, out, rows, inputs.alpha, inputs.gamma, CLASSES=classes, BLOCK=_BLOCK
    )


def forward(inputs: Inputs, sums: Tensor) -> None:
    """Fills each image's sum."""
    images, rows, classes = inputs.logits.shape
    parts = sums.new_empty(images, ceil_div(rows * classes, _BLOCK))
    _launch(inputs, None, parts)
    torch.sum(parts, 1, out=sums)


def backward(inputs: Inputs, grad_sums: Tensor, grad_logits: Tensor) -> None:
    """Fills the gradient of the logits."""
    _launch(inputs, grad_sums, grad_logits)

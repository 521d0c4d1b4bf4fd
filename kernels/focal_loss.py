"""The sigmoid focal loss from integer labels, in one pass over the logits each way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .class_loss import sigmoid_loss

_BLOCK = 1024


@triton.jit(do_not_specialize=["rows"])
def focal_loss_kernel(
    Logits: tl.tensor, Labels: tl.tensor, GradSums: tl.tensor, Out: tl.tensor,
    rows: tl.tensor, alpha: tl.tensor, gamma: tl.tensor, CLASSES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes BLOCK consecutive logits of one image, so no lane idles whatever CLASSES is.
    Out gets their summed loss or, given GradSums, their gradient."""
    image = tl.program_id(1).to(tl.int64)
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, offsets = entry < rows * CLASSES, image * rows * CLASSES + entry
    label = tl.load(Labels + image * rows + entry // CLASSES, inside, -2)
    logits = tl.load(Logits + offsets, inside, 0.0).to(tl.float32)
    loss, slope = sigmoid_loss(logits, label == entry % CLASSES, 1.0, alpha, gamma, "focal")
    counted = tl.where(label >= CLASSES, float("nan"), (label >= -1).to(tl.float32))
    if GradSums is None:
        tl.store(Out + image * tl.num_programs(0) + tl.program_id(0), tl.sum(loss * counted))
    else:
        tl.store(Out + offsets, slope * counted * tl.load(GradSums + image), inside)


def focal_loss(logits: Tensor, labels: Tensor, grad_sums: Tensor | None, alpha: float, gamma: float) -> Tensor:
    """[B, A, C] and [B, A] to the sums [B] or, given their gradient, to the logits'."""
    images, rows, classes = logits.shape
    blocks = -(-rows * classes // _BLOCK)
    out = logits.new_empty(images, blocks, dtype=torch.float32) if grad_sums is None else logits.new_empty(logits.shape)
    inputs = [None if tensor is None else tensor.contiguous() for tensor in (logits, labels, grad_sums)]
    with torch.cuda.device_of(out):
        focal_loss_kernel[blocks, images](*inputs, out, rows, alpha, gamma, CLASSES=classes, BLOCK=_BLOCK)
    return out.sum(1) if grad_sums is None else out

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
    Out gets their summed loss or, given GradSums, their gradient.

    Blocks start at multiples of BLOCK in the whole tensor, and only an image's first and last ones are masked.
    All the others are aligned and whole, and so move 16 bytes at a time.
    """
    entries = rows * CLASSES
    blocks = tl.cdiv(entries, BLOCK) + 1
    image = (tl.program_id(0) // blocks).to(tl.int64)
    start = (image * entries // BLOCK + tl.program_id(0) % blocks) * BLOCK
    offsets = start + tl.arange(0, BLOCK)
    first_entry = (start - image * entries).to(tl.int32)
    entry = first_entry + tl.arange(0, BLOCK)
    Logits += offsets
    Labels += image * rows
    if GradSums is None:
        Out += tl.program_id(0)
    else:
        Out += offsets
        GradSums += image
    if first_entry >= 0 and first_entry + BLOCK <= entries:
        _block(Logits, Labels, GradSums, Out, entry, True, alpha, gamma, CLASSES)
    else:
        _block(Logits, Labels, GradSums, Out, entry, (entry >= 0) & (entry < entries), alpha, gamma, CLASSES)


@triton.jit
def _block(
    Logits: tl.tensor, Labels: tl.tensor, GradSum: tl.tensor, Out: tl.tensor, entry: tl.tensor, inside: tl.tensor,
    alpha: tl.tensor, gamma: tl.tensor, CLASSES: tl.constexpr,
) -> None:  # fmt: skip
    """`entry` is each logit's place in its image, and Labels points to that image's."""
    label = tl.load(Labels + entry // CLASSES, inside, -2)
    logits = tl.load(Logits, inside, 0.0).to(tl.float32)
    loss, slope = sigmoid_loss(logits, label == entry % CLASSES, 1.0, alpha, gamma, "focal")
    counted = tl.where((label >= CLASSES) | (label < -2), float("nan"), (label >= -1).to(tl.float32))
    if GradSum is None:
        tl.store(Out, tl.sum(loss * counted))
    else:
        tl.store(Out, slope * counted * tl.load(GradSum), inside)


def _blocks_per_image(logits: Tensor) -> int:
    """One more than its logits fill, since they may start anywhere in the first."""
    return ceil_div(logits.shape[1] * logits.shape[2], _BLOCK) + 1


def _launch(inputs: Inputs, grad_sums: Tensor | None, out: Tensor) -> None:
    images, rows, classes = inputs.logits.shape
    tensors = contiguous(inputs.logits, inputs.labels, grad_sums)
    focal_loss_kernel[(images * _blocks_per_image(inputs.logits),)](
        *tensors, out, rows, inputs.alpha, inputs.gamma, CLASSES=classes, BLOCK=_BLOCK
    )


def forward(inputs: Inputs, sums: Tensor) -> None:
    """Fills each image's sum."""
    parts = sums.new_empty(len(sums), _blocks_per_image(inputs.logits))
    _launch(inputs, None, parts)
    torch.sum(parts, 1, out=sums)


def backward(inputs: Inputs, grad_sums: Tensor, grad_logits: Tensor) -> None:
    """Fills the gradient of the logits."""
    _launch(inputs, grad_sums, grad_logits)

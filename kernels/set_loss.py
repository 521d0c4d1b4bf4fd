"""Launches the set loss: two kernels forward and one backward, for any number of layers and images."""

from typing import Any

from torch import Tensor

from fastdetr.reference.set_loss import Inputs

from .launching import ceil_div, contiguous
from .set_loss_layers import set_loss_finish
from .set_loss_queries import SUMS, set_loss_backward, set_loss_forward
from .tiling import tiling


def forward(inputs: Inputs, terms: Tensor, metrics: Tensor, scales: Tensor) -> None:
    """Fills the terms [3, L], the metrics [2, L], and the scales [2, L] for the backward pass."""
    parts, arguments, options = _plan(inputs)
    layers, images, _, capacity = inputs.query_of_target.shape
    sums = terms.new_empty(layers * images * parts, SUMS.value)
    set_loss_forward[(len(sums),)](*arguments, *contiguous(inputs.status), sums, **options)
    targets = contiguous(inputs.labels, inputs.target_coords, inputs.counts)
    # One warp, since every thread repeats a printed message.
    set_loss_finish[(layers,)](
        sums, *targets, inputs.num_boxes, terms, metrics, scales,
        images, parts, capacity, inputs.kind.object_classes(inputs.logits),
        SOFTMAX=inputs.kind.is_softmax, BOXES=inputs.giou, num_warps=1,
    )  # fmt: skip


def backward(inputs: Inputs, scales: Tensor, grad_terms: Tensor, grad_logits: Tensor, grad_coords: Tensor) -> None:
    """Fills the gradients of the logits and the coords."""
    parts, arguments, options = _plan(inputs)
    layers, images = inputs.logits.shape[:2]
    set_loss_backward[(layers * images * parts,)](
        *arguments, grad_terms.contiguous(), scales, grad_logits, grad_coords, layers, **options
    )


def _plan(inputs: Inputs) -> tuple[int, tuple[object, ...], dict[str, Any]]:
    """The programs per layer and image, and the arguments and options that both passes share."""
    _, images, groups, capacity = inputs.query_of_target.shape
    _, _, queries, classes = inputs.logits.shape
    group_size = queries // groups
    options: dict[str, Any] = {
        **tiling("set_loss", inputs.logits.device),
        "KIND": inputs.class_loss,
        "GIOU": inputs.giou,
    }
    arguments = (
        *contiguous(inputs.logits, inputs.coords, inputs.labels, inputs.target_coords, inputs.counts),
        *contiguous(inputs.query_of_target, inputs.class_weight, inputs.pair_weights, inputs.class_targets),
        *(images, groups, group_size, classes, capacity, inputs.alpha, inputs.gamma, inputs.iou_eps),
    )
    return groups * ceil_div(group_size, options["BLOCK_Q"]), arguments, options

"""Launches the set loss: two kernels forward and one backward, for any number of layers and images."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .set_loss_layers import set_loss_finish
from .set_loss_queries import SUMS, set_loss_backward, set_loss_forward
from .tiling import tiling


class Inputs(NamedTuple):
    logits: Tensor  # [L, B, Q, C]
    coords: Tensor  # [L, B, Q, 4]
    labels: Tensor  # [B, T]
    target_coords: Tensor  # [B, T, 4]
    counts: Tensor  # [B]
    query_of_target: Tensor  # [L, B, G, T]
    class_weight: Tensor | None  # [C], for the softmax losses


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _plan(inputs: Inputs, alpha: float, gamma: float) -> tuple[int, tuple[Any, ...], dict[str, int]]:
    """The programs per layer and image, and the arguments and options that both passes share."""
    _, images, groups, capacity = inputs.query_of_target.shape
    group_size, classes = inputs.logits.shape[2] // groups, inputs.logits.shape[3]
    options = tiling("set_loss", inputs.logits.device)
    arguments = (*_contiguous(*inputs), images, groups, group_size, classes, capacity, alpha, gamma)
    return groups * -(-group_size // options["BLOCK_Q"]), arguments, options


def forward(
    inputs: Inputs, status: Tensor | None, num_boxes: Tensor | None, kind: str, alpha: float, gamma: float, giou: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The terms [3, L], the metrics [2, L], and the scales [2, L] for the backward pass."""
    parts, arguments, options = _plan(inputs, alpha, gamma)
    layers, images, groups, capacity = inputs.query_of_target.shape
    softmax = inputs.class_weight is not None
    sums = inputs.logits.new_empty(layers * images * parts, SUMS.value, dtype=torch.float32)
    terms, metrics, scales = (sums.new_empty(rows, layers) for rows in (3, 2, 2))
    with torch.cuda.device_of(sums):
        set_loss_forward[(len(sums),)](*arguments, *_contiguous(status), sums, KIND=kind, GIOU=giou, **options)
        # One warp, since every thread repeats a printed message.
        set_loss_finish[(layers,)](
            sums, *arguments[2:5], num_boxes, terms, metrics, scales,
            images, groups, parts, capacity, inputs.logits.shape[3] - softmax, SOFTMAX=softmax, BOXES=giou, num_warps=1,
        )  # fmt: skip
    return terms, metrics, scales


def backward(
    inputs: Inputs, grad_terms: Tensor, scales: Tensor, kind: str, alpha: float, gamma: float, giou: bool
) -> tuple[Tensor, Tensor]:
    parts, arguments, options = _plan(inputs, alpha, gamma)
    layers, images = inputs.logits.shape[:2]
    grad_logits, grad_coords = (tensor.new_empty(tensor.shape) for tensor in inputs[:2])
    with torch.cuda.device_of(scales):
        set_loss_backward[(layers * images * parts,)](
            *arguments,
            grad_terms.contiguous(),
            scales,
            grad_logits,
            grad_coords,
            layers,
            KIND=kind,
            GIOU=giou,
            **options,
        )
    return grad_logits, grad_coords

"""The matching cost of all layers and images at once."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from fastdetr.cpu import match_cost as cpu
from fastdetr.ops.machinery.library import launched_by
from fastdetr.ops.machinery.samples import Draw, Sample
from fastdetr.ops.machinery.validation import (
    KERNEL_DTYPES,
    check_choice,
    check_predictions,
    unsupported_dtype,
    with_one_leading_dim,
)
from fastdetr.ops.registry import Op
from fastdetr.reference import match_cost as reference
from fastdetr.reference.match_cost import Inputs
from fastdetr.runtime.backends import on_host
from fastdetr.structures.targets import Targets

CLASS_COSTS = ("softmax", "focal")


def match_cost(
    logits: Tensor,
    coords: Tensor,
    targets: Targets,
    *,
    class_cost: str = "softmax",
    cost_class: float = 1,
    cost_l1: float = 5,
    cost_giou: float = 2,
    alpha: float = 0.25,
    gamma: float = 2,
    iou_eps: float = 0,
) -> Tensor:
    """Computes the cost of giving each of an image's targets to each of its queries.

    Args:
        logits: [..., B, Q, C].
        coords: [..., B, Q, 4], boxes as (cx, cy, w, h). With `cost_giou=0` they may be line segments.
        targets: Of B images, with capacity T. On the CPU an invalid one raises ValueError.
        class_cost: "softmax" is minus the label's probability. "focal" is the focal loss of the label's logit as a
            positive, less its loss as a negative.
        cost_class: The weight of the class cost.
        cost_l1: The weight of the L1 distance.
        cost_giou: The weight of minus the GIoU.
        alpha: The focal cost's weight of the positive.
        gamma: The focal cost's exponent.
        iou_eps: Is added to the areas that the IoU and GIoU divide by. DINO has 1e-6.

    Returns:
        fp32 [..., B, Q, T] without a gradient, stored target-major, and zero past each image's count.
    """
    check_choice("class_cost", class_cost, CLASS_COSTS)
    if gamma < 0:
        raise ValueError(f"gamma must be at least 0, got {gamma}")
    check_predictions(logits, coords, targets)
    if on_host(logits):
        object_classes = logits.shape[-1] - int(class_cost == "softmax")
        targets.check(object_classes, boxes=cost_giou != 0)
    inputs = Inputs(
        logits=with_one_leading_dim(logits.detach(), 3),
        coords=with_one_leading_dim(coords.detach(), 3),
        labels=targets.labels,
        target_coords=targets.coords.detach(),
        counts=targets.counts,
        focal=class_cost == "focal",
        cost_class=float(cost_class),
        cost_l1=float(cost_l1),
        cost_giou=float(cost_giou),
        alpha=float(alpha),
        gamma=float(gamma),
        iou_eps=float(iou_eps),
    )
    cost = OP(inputs)
    return cost.view(*logits.shape[:-2], *cost.shape[2:]).transpose(-1, -2)


def _declines(inputs: Inputs) -> str | None:
    return unsupported_dtype(inputs.logits, inputs.coords)


def _allocate(inputs: Inputs) -> Tensor:
    layers, images, queries, _ = inputs.logits.shape
    return inputs.logits.new_empty(layers, images, inputs.labels.shape[1], queries, dtype=torch.float32)


_kernel = launched_by("match_cost", "fastdetr.kernels.match_cost.forward")(_allocate)
_native = launched_by("match_cost_cpu", cpu.forward)(_allocate)


def _on_cpu(inputs: Inputs) -> Tensor:
    return reference.match_cost(inputs) if _declines(inputs) else _native(inputs)


def _sample(
    draw: Draw, *, dtype: torch.dtype, focal: bool, cost_giou: float = 2.0, shape: tuple[int, int, int], capacity: int
) -> Inputs:
    layers, images, queries = shape
    queries, capacity = draw.length(queries), draw.length(capacity)
    return Inputs(
        logits=2 * draw.normal(layers, images, queries, 92, dtype=dtype),
        coords=draw.boxes(layers, images, queries, dtype=dtype),
        labels=draw.integers(images, capacity, high=91),
        target_coords=draw.boxes(images, capacity),
        counts=draw.counts(images, capacity),
        focal=focal,
        cost_class=2.0,
        cost_l1=5.0,
        cost_giou=cost_giou,
        alpha=0.25,
        gamma=2.0,
        iou_eps=1e-3 if focal else 0.0,
    )


def _samples() -> Iterator[Sample]:
    for dtype in KERNEL_DTYPES:
        small = partial(_sample, dtype=dtype, shape=(1, 3, 40), capacity=20)
        yield Sample("softmax cost", partial(small, focal=False))
        yield Sample("focal cost", partial(small, focal=True))
    yield Sample("lines", partial(small, dtype=torch.float32, focal=False, cost_giou=0.0))
    yield Sample(
        "DETR", partial(_sample, dtype=torch.float32, focal=False, shape=(6, 16, 100), capacity=63), large=True
    )
    yield Sample("DINO", partial(_sample, dtype=torch.bfloat16, focal=True, shape=(7, 4, 900), capacity=63), large=True)


OP: Op[Inputs, Tensor] = Op(
    name="match_cost",
    reference=reference.match_cost,
    kernel=_kernel,
    cpu=_on_cpu,
    cpu_is_native=True,
    samples=_samples,
    declines=_declines,
)

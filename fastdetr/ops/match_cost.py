from typing import Any

import torch
from torch import Tensor

from fastdetr.ops._library import as_layers, check_predictions, define, unsupported_dtype
from fastdetr.reference import match_cost as reference
from fastdetr.runtime.backends import use_kernel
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
) -> Tensor:
    """The cost of giving each of an image's targets to each of its queries.

    `logits` [..., B, Q, C] and `coords` [..., B, Q, 4] give fp32 [..., B, Q, T], stored target-major
    and zero past each image's count. With `cost_giou=0`, coords may be line segments.
    """
    if class_cost not in CLASS_COSTS:
        raise ValueError(f"class_cost must be one of {', '.join(CLASS_COSTS)}, got {class_cost!r}")
    check_predictions(logits, coords, targets)
    fused = use_kernel("match_cost", logits.device, unsupported_dtype(logits, coords))
    settings = [float(value) for value in (cost_class, cost_l1, cost_giou, alpha, gamma)]
    predictions = as_layers(logits.detach(), 3), as_layers(coords.detach(), 3)
    cost = _op(
        *predictions, targets.labels, targets.coords.detach(), targets.counts, class_cost == "focal", *settings, fused
    )
    return cost.view(*logits.shape[:-2], *cost.shape[2:]).transpose(-1, -2)


def _run(
    logits: Tensor,
    coords: Tensor,
    labels: Tensor,
    target_coords: Tensor,
    counts: Tensor,
    focal: bool,
    cost_class: float,
    cost_l1: float,
    cost_giou: float,
    alpha: float,
    gamma: float,
    fused: bool,
) -> Tensor:
    targets = Targets(labels, target_coords, counts)
    if logits.is_cpu:
        targets.check(logits.shape[-1] - (not focal), boxes=cost_giou != 0)
    settings = focal, cost_class, cost_l1, cost_giou, alpha, gamma
    if not fused:
        return reference.match_cost(logits, coords, targets, *settings)
    from fastdetr.kernels import match_cost as kernel

    return kernel.match_cost(logits, coords, labels, target_coords, counts, *settings)


def _fake(logits: Tensor, coords: Tensor, labels: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape[0], *labels.shape, logits.shape[2], dtype=torch.float32)


_op = define("match_cost", _run, _fake)

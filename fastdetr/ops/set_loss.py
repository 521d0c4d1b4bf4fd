from typing import Any

import torch
from torch import Tensor

from fastdetr.ops._library import as_layers, check_predictions, define, differentiate, unsupported_dtype
from fastdetr.reference import set_loss as reference
from fastdetr.reference.class_loss import ClassLoss
from fastdetr.runtime.backends import on_host, use_kernel
from fastdetr.structures.results import SetLoss
from fastdetr.structures.targets import Targets


def set_loss(
    logits: Tensor,
    coords: Tensor,
    targets: Targets,
    query_of_target: Tensor,
    *,
    class_loss: str = "cross_entropy",
    eos_coef: float = 0.1,
    class_weight: Tensor | None = None,
    alpha: float | None = None,
    gamma: float = 2.0,
    giou: bool = True,
    num_boxes: Tensor | float | None = None,
    status: Tensor | None = None,
) -> SetLoss:
    """The class, L1 and GIoU losses and the logging values of each layer, in fp32.

    `query_of_target` is [..., B, T], or [..., B, G, T] for G equal groups of queries that are each
    counted from zero; it names no query twice. `class_weight` [C] overrides `eos_coef`. `num_boxes`
    defaults to G times the number of targets, and at least 1. With `giou=False`, coords may be line
    segments. A layer with a non-finite prediction, or with a non-zero solver `status`, gets NaN
    losses and gradients.
    """
    kind = ClassLoss.named(class_loss, alpha, gamma)
    check_predictions(logits, coords, targets)
    query_of_target = _grouped(query_of_target, logits, targets)
    if on_host(logits):
        targets.check(kind.object_classes(logits), boxes=giou)
    num_boxes, class_weight = loss_constants(logits, kind, giou, class_weight, num_boxes, eos_coef)
    if status is not None:
        status = status.reshape(query_of_target.shape[:-1])

    predictions: tuple[Tensor, Tensor] = as_layers(logits, 3), as_layers(coords, 3)
    if use_kernel("set_loss", logits.device, unsupported_dtype(logits, coords)):
        terms, metrics, _ = _forward(
            *predictions, *targets.tensors(), query_of_target, status, num_boxes, class_weight, *kind, giou
        )
    else:
        terms, metrics = reference.set_loss(
            *predictions, targets, query_of_target, status, num_boxes, class_weight, kind, giou
        )
    if logits.dim() == 4:
        return SetLoss(terms, metrics)
    return SetLoss(terms.view(3, *logits.shape[:-3]), metrics.view(2, *logits.shape[:-3]))


def loss_constants(
    logits: Tensor,
    kind: ClassLoss,
    giou: bool,
    class_weight: Tensor | None,
    num_boxes: Tensor | float | None,
    eos_coef: float = 0.1,
) -> tuple[Tensor | None, Tensor | None]:
    """The number of boxes and the class weights, checked, in fp32 on the logits' device."""
    if not giou and kind.name in ("varifocal", "iou_bce"):
        raise ValueError(f"the {kind.name} loss needs boxes, so giou must be True")
    if isinstance(num_boxes, Tensor):
        num_boxes = num_boxes.detach().to(logits.device, torch.float32).reshape(())
    elif num_boxes is not None:
        num_boxes = logits.new_full((), num_boxes, dtype=torch.float32)
    return num_boxes, _class_weight(logits, class_weight, eos_coef) if kind.is_softmax else None


def _grouped(query_of_target: Tensor, logits: Tensor, targets: Targets) -> Tensor:
    """As int64 [L, B, G, T]."""
    grouped = query_of_target.unsqueeze(-2) if query_of_target.dim() == logits.dim() - 1 else query_of_target
    batch, capacity = tuple(logits.shape[:-2]), targets.labels.shape[1]
    if grouped.shape[:-2] != batch or grouped.shape[-1] != capacity or grouped.is_floating_point():
        given = f"{query_of_target.dtype} {tuple(query_of_target.shape)}"
        raise ValueError(f"query_of_target must be integers of shape {(*batch, capacity)}, got {given}")
    if grouped.shape[-2] == 0 or logits.shape[-2] % grouped.shape[-2]:
        raise ValueError(f"{logits.shape[-2]} queries do not divide into {grouped.shape[-2]} groups")
    return as_layers(grouped, 3).to(logits.device, torch.int64)


def _class_weight(logits: Tensor, given: Tensor | None, eos_coef: float) -> Tensor:
    classes = logits.shape[-1]
    if given is None:
        weight = logits.new_ones(classes, dtype=torch.float32)
        weight[-1:].fill_(eos_coef)
        return weight
    if given.shape != (classes,):
        raise ValueError(f"the logits have {classes} classes with no-object, but class_weight is {tuple(given.shape)}")
    return given.detach().to(logits.device, torch.float32, non_blocking=given.is_cpu)


def _run_forward(
    logits: Tensor,
    coords: Tensor,
    labels: Tensor,
    target_coords: Tensor,
    counts: Tensor,
    query_of_target: Tensor,
    status: Tensor | None,
    num_boxes: Tensor | None,
    class_weight: Tensor | None,
    class_loss: str,
    alpha: float,
    gamma: float,
    giou: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    from fastdetr.kernels import set_loss as kernel

    inputs = kernel.Inputs(logits, coords, labels, target_coords, counts, query_of_target, class_weight)
    return kernel.forward(inputs, status, num_boxes, class_loss, alpha, gamma, giou)


def _run_backward(
    grad_terms: Tensor,
    scales: Tensor,
    logits: Tensor,
    coords: Tensor,
    labels: Tensor,
    target_coords: Tensor,
    counts: Tensor,
    query_of_target: Tensor,
    class_weight: Tensor | None,
    class_loss: str,
    alpha: float,
    gamma: float,
    giou: bool,
) -> tuple[Tensor, Tensor]:
    from fastdetr.kernels import set_loss as kernel

    inputs = kernel.Inputs(logits, coords, labels, target_coords, counts, query_of_target, class_weight)
    return kernel.backward(inputs, grad_terms, scales, class_loss, alpha, gamma, giou)


def _fake_forward(logits: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(logits.new_empty(rows, logits.shape[0], dtype=torch.float32) for rows in (3, 2, 2))


def _fake_backward(grad_terms: Tensor, scales: Tensor, logits: Tensor, coords: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return logits.new_empty(logits.shape), coords.new_empty(coords.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, metrics, scales = output
    ctx.mark_non_differentiable(metrics, scales)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(scales, *inputs[:6], inputs[8])
    ctx.settings = inputs[9:]


def _gradients(ctx: Any, grad_terms: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    return *_backward(grad_terms, *ctx.saved_tensors, *ctx.settings), *[None] * 11


_forward = define("set_loss", _run_forward, _fake_forward)
_backward = define("set_loss_backward", _run_backward, _fake_backward)
differentiate(_forward, _gradients, _remember)

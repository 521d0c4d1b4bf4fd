"""The class and box losses of all layers and images at once."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from fastdetr.cpu import set_loss as cpu
from fastdetr.ops.machinery.library import differentiable, launched_by
from fastdetr.ops.machinery.samples import Draw, Sample
from fastdetr.ops.machinery.validation import KERNEL_DTYPES, check_predictions, unsupported_dtype, with_one_leading_dim
from fastdetr.ops.registry import Op
from fastdetr.reference import set_loss as reference
from fastdetr.reference.class_loss import CLASS_LOSSES, IOU_LOSSES, ClassLoss
from fastdetr.reference.set_loss import Inputs
from fastdetr.runtime.backends import on_host
from fastdetr.runtime.constants import constant
from fastdetr.structures.results import PairLosses, SetLoss
from fastdetr.structures.targets import Targets

_HIGHEST_CLASS_TARGET = 1.001  # an IoU may round to just above 1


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
    gamma: float | None = None,
    giou: bool = True,
    iou_eps: float = 0,
    num_boxes: Tensor | float | None = None,
    status: Tensor | None = None,
    pair_weights: Tensor | None = None,
    class_targets: Tensor | None = None,
    per_pair: bool = False,
) -> SetLoss:
    """Computes each layer's class, L1 and GIoU losses and its logging values, in fp32.

    A layer with a non-finite prediction or a non-zero `status` gets NaN losses and gradients. So does a layer with an
    invalid target, pair or class target on a GPU; on the CPU those raise ValueError.

    Args:
        logits: [..., B, Q, C].
        coords: [..., B, Q, 4], boxes as (cx, cy, w, h).
        targets: Of B images, with capacity T.
        query_of_target: [..., B, T], with -1 for an unmatched target. For G equal groups of queries it is
            [..., B, G, T], and counts from zero within each group. It must not name a query twice.
        class_loss: "cross_entropy", "softmax_focal", "focal", "varifocal", "iou_bce" or "mal". With
            "varifocal_undetached", the negatives' weight has a gradient too, as in ultralytics.
        eos_coef: The weight of the no-object class in the two softmax losses.
        class_weight: [C], the weight of every class in the two softmax losses, in place of `eos_coef`.
        alpha: The class loss's weight; by default its paper's.
        gamma: The class loss's exponent; by default its paper's.
        giou: False leaves out the GIoU loss, so that the coords may be line segments.
        iou_eps: Is added to the areas that the IoU and GIoU divide by. DINO has 1e-6.
        num_boxes: What the sums are divided by; by default G times the number of targets, and at least 1.
        status: The solver's, in the shape of `query_of_target` without T.
        pair_weights: Multiplies each pair's L1 and GIoU losses. It broadcasts to `query_of_target`.
        class_targets: Each pair's soft target within [0, 1], in place of its IoU, or of 1 in the focal loss. It
            broadcasts to `query_of_target`. The softmax losses do not take it.
        per_pair: Also return each pair's own losses and IoU, as `pairs`.

    Returns:
        A SetLoss, whose values have the shape [...].
    """
    kind = ClassLoss.named(class_loss, alpha, gamma)
    check_predictions(logits, coords, targets)
    _check_options(kind, giou, class_weight, class_targets)
    grouped = _grouped(query_of_target, logits, targets)
    if status is not None:
        status = status.to(logits.device).reshape(grouped.shape[:-1])
    inputs = Inputs(
        logits=with_one_leading_dim(logits, 3),
        coords=with_one_leading_dim(coords, 3),
        labels=targets.labels,
        target_coords=targets.coords.detach(),
        counts=targets.counts,
        query_of_target=grouped,
        status=status,
        num_boxes=_num_boxes(num_boxes, targets, groups=grouped.shape[2]),
        class_weight=_class_weight(class_weight, eos_coef, logits) if kind.is_softmax else None,
        pair_weights=_per_pair("pair_weights", pair_weights, query_of_target, grouped),
        class_targets=_per_pair("class_targets", class_targets, query_of_target, grouped),
        class_loss=kind.name,
        alpha=kind.alpha,
        gamma=kind.gamma,
        giou=giou,
        iou_eps=float(iou_eps),
    )
    if class_targets is not None:  # a layer with one out of range counts as failed
        failed = _invalid_class_targets(inputs, targets).any(3)
        inputs = inputs._replace(status=failed.int() if status is None else status.masked_fill(failed, 1))
    terms, metrics = OP(inputs)
    if on_host(terms) and terms.isnan().any():
        targets.check(kind.object_classes(logits), boxes=giou)
        _check_pairs(inputs)
        _check_class_targets(inputs, targets)
    pairs = None
    if per_pair:
        pairs = PairLosses(*[values.view(query_of_target.shape) for values in reference.pair_losses(inputs)])
    layers = logits.shape[:-3]
    return SetLoss(terms.view(3, *layers), metrics.view(2, *layers), pairs)


def _check_options(kind: ClassLoss, giou: bool, class_weight: Tensor | None, class_targets: Tensor | None) -> None:
    if kind.name in IOU_LOSSES and not giou and class_targets is None:
        raise ValueError(f"the {kind.name} loss needs each pair's IoU, so giou must be True or class_targets given")
    if class_weight is not None and not kind.is_softmax:
        raise ValueError(f"class_weight is for the softmax losses, and the {kind.name} loss has none")
    if class_targets is not None and kind.is_softmax:
        raise ValueError(f"class_targets is for the sigmoid losses, not for {kind.name}")


def _grouped(query_of_target: Tensor, logits: Tensor, targets: Targets) -> Tensor:
    """As int64 [L, B, G, T] on the logits' device."""
    grouped = query_of_target.unsqueeze(-2) if query_of_target.dim() == logits.dim() - 1 else query_of_target
    batch = tuple(logits.shape[:-2])
    capacity = targets.labels.shape[1]
    if grouped.shape[:-2] != batch or grouped.shape[-1] != capacity or grouped.is_floating_point():
        given = f"{query_of_target.dtype} {tuple(query_of_target.shape)}"
        raise ValueError(f"query_of_target must be integers of shape {(*batch, capacity)}, got {given}")
    groups = grouped.shape[-2]
    if groups == 0 or logits.shape[-2] % groups:
        raise ValueError(f"{logits.shape[-2]} queries do not divide into {groups} groups")
    return with_one_leading_dim(grouped, 3).to(logits.device, torch.int64)


def _num_boxes(given: Tensor | float | None, targets: Targets, groups: int) -> Tensor:
    counts = targets.counts
    if given is None:
        return counts.expand(groups, -1).sum(dtype=torch.float32).clamp(min=1)
    if isinstance(given, Tensor):
        return given.detach().to(counts.device, torch.float32, non_blocking=given.is_cpu).reshape(())
    return counts.new_full((), given, dtype=torch.float32)


def _class_weight(given: Tensor | None, eos_coef: float, logits: Tensor) -> Tensor:
    classes = logits.shape[-1]
    if given is None:
        return constant((1.0,) * (classes - 1) + (float(eos_coef),), logits.device)
    if given.shape != (classes,):
        raise ValueError(f"the logits have {classes} classes with no-object, but class_weight is {tuple(given.shape)}")
    if given.requires_grad and torch.is_grad_enabled():
        raise ValueError("class_weight gets no gradient, so detach it")
    return given.detach().to(logits.device, torch.float32, non_blocking=given.is_cpu)


def _per_pair(name: str, values: Tensor | None, query_of_target: Tensor, grouped: Tensor) -> Tensor | None:
    """As fp32 [L, B, G, T]."""
    if values is None:
        return None
    if values.requires_grad:
        raise ValueError(f"{name} gets no gradient, so detach it; per_pair=True gives losses to weight in any way")
    sizes = zip(reversed(values.shape), reversed(query_of_target.shape), strict=False)
    if values.dim() > query_of_target.dim() or any([size != 1 and size != full for size, full in sizes]):
        raise ValueError(f"{name} must broadcast to {tuple(query_of_target.shape)}, got {tuple(values.shape)}")
    return values.to(grouped.device, torch.float32).expand(query_of_target.shape).reshape(grouped.shape)


def _check_pairs(inputs: Inputs) -> None:
    group_size = inputs.logits.shape[2] // inputs.query_of_target.shape[2]
    for image, count in enumerate(inputs.counts.tolist()):
        for queries in inputs.query_of_target[:, image, :, :count].flatten(0, 1).tolist():
            named = [query for query in queries if query >= 0]
            if max(named, default=-1) >= group_size:
                raise ValueError(f"image {image}: query {max(named)} is outside 0..{group_size - 1}")
            if len(set(named)) < len(named):
                raise ValueError(f"image {image}: query {max(named, key=named.count)} is paired with several targets")


def _invalid_class_targets(inputs: Inputs, targets: Targets) -> Tensor:
    """Boolean [L, B, G, T]. A slot without a pair may hold anything."""
    assert inputs.class_targets is not None
    is_pair = (inputs.query_of_target >= 0) & ~targets.padding()[:, None]
    return is_pair & ((inputs.class_targets < 0) | (inputs.class_targets > _HIGHEST_CLASS_TARGET))


def _check_class_targets(inputs: Inputs, targets: Targets) -> None:
    if inputs.class_targets is None:
        return
    invalid = inputs.class_targets[_invalid_class_targets(inputs, targets)]
    if len(invalid) > 0:
        raise ValueError(f"class_targets must be within [0, 1], got {float(invalid[0]):g}")


def _declines(inputs: Inputs) -> str | None:
    return unsupported_dtype(inputs.logits, inputs.coords)


def _variant(inputs: Inputs) -> str:
    return f"{str(inputs.logits.dtype).removeprefix('torch.')}, {inputs.class_loss}"


@launched_by("set_loss", "fastdetr.kernels.set_loss.forward")
def _forward(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    per_layer = partial(inputs.logits.new_empty, dtype=torch.float32)
    layers = inputs.logits.shape[0]
    return per_layer((3, layers)), per_layer((2, layers)), per_layer((2, layers))


@launched_by("set_loss_backward", "fastdetr.kernels.set_loss.backward")
def _backward(inputs: Inputs, scales: Tensor, grad_terms: Tensor) -> tuple[Tensor, Tensor]:
    return inputs.logits.new_empty(inputs.logits.shape), inputs.coords.new_empty(inputs.coords.shape)


_with_scales = differentiable(
    _forward, _backward, outputs=["terms", "metrics", "scales"], gradients=["logits", "coords"]
)


def _kernel(inputs: Inputs) -> tuple[Tensor, Tensor]:
    terms, metrics, _ = _with_scales(inputs)
    return terms, metrics


def _sample(
    draw: Draw,
    *,
    class_loss: str,
    dtype: torch.dtype,
    shape: tuple[int, int, int, int] = (1, 3, 2, 40),
    capacity: int = 9,
    giou: bool = True,
    weighted: bool = False,
) -> Inputs:
    kind = ClassLoss.named(class_loss)
    layers, images, groups, group_size = shape
    group_size, capacity = draw.length(group_size), draw.length(capacity)
    pairs = layers, images, groups, capacity
    return Inputs(
        logits=2 * draw.normal(layers, images, groups * group_size, 35, dtype=dtype),
        coords=draw.boxes(layers, images, groups * group_size, dtype=dtype),
        labels=draw.integers(images, capacity, high=34),
        target_coords=draw.boxes(images, capacity),
        counts=draw.counts(images, capacity),
        query_of_target=(draw.integers(*pairs[:3], 1, high=group_size) + draw.steps(capacity)) % group_size,
        status=draw.integers(*pairs[:3], high=1, dtype=torch.int32),
        num_boxes=draw.uniform(low=5, high=9),
        class_weight=draw.uniform(35, low=0.1) if kind.is_softmax else None,
        pair_weights=draw.uniform(*pairs) if weighted else None,
        class_targets=draw.uniform(*pairs) if weighted else None,
        class_loss=class_loss,
        alpha=kind.alpha,
        gamma=kind.gamma,
        giou=giou,
        iou_eps=1e-3 if weighted else 0.0,
    )


def _samples() -> Iterator[Sample]:
    for dtype in KERNEL_DTYPES:
        for class_loss in CLASS_LOSSES:
            rare = dtype != torch.float32 and class_loss != "focal"
            yield Sample("query groups", partial(_sample, class_loss=class_loss, dtype=dtype), dtype, rare=rare)
    fp32 = partial(_sample, dtype=torch.float32)
    yield Sample("lines", partial(fp32, class_loss="softmax_focal", giou=False))
    yield Sample("pair weights and soft targets", partial(fp32, class_loss="focal", weighted=True))
    for class_loss in CLASS_LOSSES:
        dtype = torch.float32 if ClassLoss.named(class_loss).is_softmax else torch.bfloat16
        make = partial(_sample, class_loss=class_loss, dtype=dtype, shape=(6, 8, 1, 300), capacity=63)
        yield Sample("decoder", make, dtype, large=True)


OP: Op[Inputs, tuple[Tensor, Tensor]] = Op(
    name="set_loss",
    reference=reference.set_loss,
    kernel=_kernel,
    cpu=cpu.set_loss,
    samples=_samples,
    gradients=("logits", "coords"),
    declines=_declines,
    variant=_variant,
)

"""The set loss's last step: each layer's sums, added in a fixed order and normalised."""

import triton
import triton.language as tl

from .boxes import load_coords
from .set_loss_queries import CLASS, FAULTS, GIOU_LOSS, L1, MATCHED, OBJECTS, RIGHT, SUMS, WEIGHT

_IMAGES, _PARTS, _TARGETS = tl.constexpr(8), tl.constexpr(16), tl.constexpr(32)
_VALID = tl.constexpr(2**31 - 1)


@triton.jit
def _pick(sums: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, SUMS)[None, :] == INDEX, sums, 0.0), 1)


@triton.jit
def _first_fault(
    Labels: tl.tensor, TargetCoords: tl.tensor, image: tl.tensor, count: tl.tensor, capacity: tl.tensor,
    object_classes: tl.tensor, BOXES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The first thing that Targets.check would reject, as (image * (capacity + 1) + object) * 4 + cause."""
    slot = image * (capacity + 1)
    fault = tl.min(tl.where((count < 0) | (count > capacity), slot * 4, _VALID))
    count = tl.minimum(count, capacity).to(tl.int32)
    for first in range(0, tl.max(count), _TARGETS):
        target = first + tl.arange(0, _TARGETS)[None, :]
        real, index = target < count[:, None], image[:, None] * capacity + target
        label, coords = tl.load(Labels + index, real, 0), load_coords(TargetCoords + index * 4, real)
        cause = tl.zeros(label.shape, tl.int32)
        if BOXES:
            cause = tl.where((coords[2] < 0) | (coords[3] < 0), 3, cause)
        for axis in tl.static_range(4):
            cause = tl.where((coords[axis] >= -1) & (coords[axis] <= 2), cause, 2)
        cause = tl.where((label < 0) | (label >= object_classes), 1, cause)
        fault = tl.minimum(fault, tl.min(tl.where(cause > 0, (slot[:, None] + target) * 4 + cause, _VALID)))
    return fault


@triton.jit
def _report(fault: tl.tensor, capacity: tl.tensor) -> None:
    image = fault // 4 // (capacity + 1)
    if fault % 4 == 0:
        tl.device_print("fastdetr: a target count is beyond the capacity in image", image)
    elif fault % 4 == 1:
        tl.device_print("fastdetr: a label is out of range in image", image)
    elif fault % 4 == 2:
        tl.device_print("fastdetr: a target coordinate is NaN or outside [-1, 2] in image", image)
    else:
        tl.device_print("fastdetr: a target box has a negative size in image", image)
    tl.device_print("fastdetr: criterion.check() has the details of object", fault // 4 % (capacity + 1))


@triton.jit(do_not_specialize=["images", "parts", "capacity", "object_classes"])
def set_loss_finish(
    Sums: tl.tensor, Labels: tl.tensor, TargetCoords: tl.tensor, Counts: tl.tensor, NumBoxes: tl.tensor,
    Terms: tl.tensor, Metrics: tl.tensor, Scales: tl.tensor,
    images: tl.tensor, parts: tl.tensor, capacity: tl.tensor,
    object_classes: tl.tensor, SOFTMAX: tl.constexpr, BOXES: tl.constexpr,
) -> None:  # fmt: skip
    """One program per layer. Sums is [L, B, parts, SUMS]; the results are [3, L], [2, L] and [2, L]."""
    layer, layers = tl.program_id(0), tl.num_programs(0)
    sums = tl.zeros([_IMAGES, SUMS], tl.float32)
    miscount = tl.zeros([_IMAGES], tl.float32)
    fault = tl.full([], _VALID, tl.int32)
    for first_image in range(0, images, _IMAGES):
        image = first_image + tl.arange(0, _IMAGES)
        of_image = tl.zeros([_IMAGES, SUMS], tl.float32)
        for first_part in range(0, parts, _PARTS):
            part = first_part + tl.arange(0, _PARTS)[None, :, None]
            pointers = Sums + ((layer * images + image[:, None, None]) * parts + part) * SUMS + tl.arange(0, SUMS)
            of_image += tl.sum(tl.load(pointers, (image < images)[:, None, None] & (part < parts), 0.0), 1)
        count = tl.load(Counts + image, image < images, 0)
        sums += of_image
        miscount += tl.abs(_pick(of_image, OBJECTS) - count.to(tl.float32))
        fault = tl.minimum(fault, _first_fault(Labels, TargetCoords, image, count, capacity, object_classes, BOXES))
    if (fault != _VALID) & (layer == 0):
        _report(fault, capacity)

    one = tl.where((fault == _VALID) & (tl.sum(_pick(sums, FAULTS)) == 0), 1.0, float("nan"))
    box_scale = one / tl.load(NumBoxes)
    class_scale = box_scale
    if SOFTMAX:
        weight = tl.sum(_pick(sums, WEIGHT))
        class_scale = one / tl.where(weight > 0, weight, 1.0)
    tl.store(Scales + layer, class_scale)
    tl.store(Scales + layers + layer, box_scale)
    tl.store(Terms + layer, tl.sum(_pick(sums, CLASS)) * class_scale)
    tl.store(Terms + layers + layer, tl.sum(_pick(sums, L1)) * box_scale)
    tl.store(Terms + 2 * layers + layer, tl.sum(_pick(sums, GIOU_LOSS)) * box_scale)
    tl.store(Metrics + layer, 100 - 100 * tl.sum(_pick(sums, RIGHT)) / tl.maximum(tl.sum(_pick(sums, MATCHED)), 1.0))
    tl.store(Metrics + layers + layer, tl.sum(miscount) / tl.maximum(images, 1))

"""The argument checks and the sample inputs that the point-sampled mask ops share."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdetr.ops.machinery.samples import Draw, Sample
from fastdetr.ops.machinery.validation import KERNEL_DTYPES, check_same_device
from fastdetr.structures.targets import TargetMasks, Targets

SAMPLINGS = ("bilinear", "nearest")


def check_masks(masks: Tensor) -> None:
    """Raises unless these are one layer's mask logits."""
    if masks.dim() != 4 or not masks.is_floating_point() or 0 in masks.shape[1:]:
        raise ValueError(f"masks must be floating-point logits [B, Q, h, w], got {masks.dtype} {tuple(masks.shape)}")


def masks_of(targets: Targets, masks: Tensor) -> TargetMasks:
    """Returns the targets' masks, or raises unless they belong with the predicted `masks`."""
    check_masks(masks)
    if not isinstance(targets, Targets) or targets.masks is None:
        raise TypeError("targets must be a Targets with masks: see Targets.from_list(dicts, masks=True)")
    if masks.shape[0] != targets.counts.shape[0]:
        raise ValueError(f"{masks.shape[0]} images have predictions but {targets.counts.shape[0]} have targets")
    check_same_device(masks=masks, targets=targets.counts)
    return targets.masks


def checked_points(name: str, points: Tensor, masks: Tensor, sets: tuple[int, ...], fewest: int = 1) -> Tensor:
    """Returns points [one of `sets`, K, 2] in fp32, or raises."""
    is_right = points.dim() == 3 and any([points.shape[0] == count for count in sets]) and points.shape[2] == 2
    if not is_right or points.shape[1] < fewest or not points.is_floating_point():
        expected = f"[{' or '.join(map(str, sets))}, K, 2] with K of at least {fewest}"
        raise ValueError(f"{name} must be floating-point {expected}, got {points.dtype} {tuple(points.shape)}")
    if points.requires_grad:
        raise ValueError(f"{name} get no gradient, so detach them")
    check_same_device(masks=masks, **{name: points})
    return points.float()


def checked_pairs(pairs: Tensor, masks: Tensor) -> Tensor:
    """Returns pairs [3, P] as int64, or raises."""
    if pairs.dim() != 2 or pairs.shape[0] != 3 or pairs.is_floating_point():
        given = f"{pairs.dtype} {tuple(pairs.shape)}"
        raise ValueError(f"pairs must be integers [3, P]: images, queries and targets; got {given}")
    if pairs.shape[1] > 0 and masks.shape[0] == 0:
        raise ValueError(f"there are {pairs.shape[1]} pairs, but no images")
    check_same_device(masks=masks, pairs=pairs)
    return pairs.long()


def variant_with_targets(inputs: Any) -> str:
    """Names the form of a kernel that samples predictions and targets."""
    dtypes = [str(masks.dtype).removeprefix("torch.") for masks in (inputs.masks, inputs.target_masks)]
    return f"{dtypes[0]}, {SAMPLINGS[inputs.nearest]} {dtypes[1]} targets"


class Problem(NamedTuple):
    """The sizes and dtypes of a sample. Its first image has `capacity` targets, its second none, and its third two."""

    dtype: torch.dtype
    soft_targets: bool = False
    nearest: bool = False
    queries: int = 3
    capacity: int = 3
    size: int = 9
    points: int = 300

    def masks(self, draw: Draw) -> Tensor:
        """Logits [3, Q, h, w]."""
        return 3 * draw.normal(3, draw.length(self.queries), draw.length(self.size), self.size + 2, dtype=self.dtype)

    def targets(self, draw: Draw) -> tuple[Tensor, Tensor]:
        """The target masks, and where each image's start."""
        capacity = draw.length(self.capacity)
        shape = capacity + 2, 4 * self.size, draw.length(3 * self.size)
        values = draw.uniform(*shape) if self.soft_targets else draw.mask(*shape, share=0.4)
        return values, torch.tensor([0, capacity, capacity, capacity + 2], device="cpu").to(draw.device)

    def pairs(self, draw: Draw) -> Tensor:
        """[3, P], some of which name the same query."""
        step = draw.steps(draw.length(self.capacity))
        return torch.stack([step % 2 * 2, step % 2, step // 2 % 2])

    def point_sets(self, draw: Draw, sets: int, times: float = 1) -> Tensor:
        """[sets, K, 2], some of which are off the masks."""
        return draw.uniform(sets, draw.length(int(times * self.points)), 2, low=-0.1, high=1.1)


MASK2FORMER = Problem(torch.bfloat16, queries=100, capacity=20, size=256, points=12544)


def samples_with_targets(make: Callable[..., Any], rounds_to_dtype: bool) -> Iterator[Sample]:
    """A small sample for each `variant_with_targets`, and the large ones."""
    for dtype, soft_targets, nearest in itertools.product(KERNEL_DTYPES, (False, True), (False, True)):
        problem = Problem(dtype, soft_targets, nearest)
        precision = dtype if rounds_to_dtype else torch.float32
        rare = soft_targets != nearest or (nearest and dtype != torch.float32)
        yield Sample("ragged targets", partial(make, problem=problem), precision, rare=rare)
    yield Sample("Mask2Former", partial(make, problem=MASK2FORMER), torch.bfloat16, large=True)
    rf_detr = Problem(torch.float32, soft_targets=True, nearest=True, queries=1300, capacity=50, size=78, points=380)
    yield Sample("RF-DETR", partial(make, problem=rf_detr), large=True)

"""A batch's ground truth, padded to one size."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastdetr.runtime.backends import on_host
from fastdetr.runtime.constants import constant

# Augmentation may push a box a little past the image; anything further is in the wrong units.
LOWEST_COORD = -1.0
HIGHEST_COORD = 2.0
# One dict per image, as the original DETR's datasets give them.
TargetDicts = Sequence[Mapping[str, Any]]


@dataclass
class TargetMasks:
    """The masks of all of a batch's targets, one image after another and without padding.

    Attributes:
        values: [N, H, W], boolean or fp32.
        counts: Each image's number of masks.
        starts: int64 [B + 1]: image b has the masks from `starts[b]` up to `starts[b + 1]`.
    """

    values: Tensor
    counts: tuple[int, ...]
    starts: Tensor

    @classmethod
    def from_list(cls, masks: Sequence[Tensor]) -> "TargetMasks":
        """Packs each image's masks [N, H, W], without waiting for the device.

        Integer masks become boolean, True where they are not zero. Floating-point ones keep their values.
        """
        counts = tuple([len(own) for own in masks])
        filled = [own.detach() for own in masks if len(own)]  # an empty tensor may have any shape and dtype
        if any([own.dim() != 3 or own.shape[1:] != filled[0].shape[1:] or own.numel() == 0 for own in filled]):
            raise ValueError(
                "every image's masks must be [N, H, W] with one H and W, so pad them to the area that the predictions "
                f"cover; got {[tuple(own.shape) for own in masks]}"
            )
        values = torch.cat(filled) if filled else masks[0].new_zeros(0, 1, 1)
        numbers = torch.arange(sum(counts) + 1, device=values.device)
        starts = torch.stack([numbers[start] for start in (0, *itertools.accumulate(counts))])
        return cls(values.float() if values.is_floating_point() else values.bool(), counts, starts)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "TargetMasks":
        """Returns the same masks on a device."""
        values = self.values.to(device, non_blocking=non_blocking)
        return TargetMasks(values, self.counts, self.starts.to(device, non_blocking=non_blocking))


@dataclass
class Targets:
    """Ground truth padded to a fixed capacity T. Entries past an image's count are ignored.

    Attributes:
        labels: int64 [B, T].
        coords: fp32 [B, T, 4]: boxes (cx, cy, w, h) or segments (x1, y1, x2, y2), relative to the image.
        counts: int64 [B].
        masks: For the point-sampled mask costs and losses.
    """

    labels: Tensor
    coords: Tensor
    counts: Tensor
    masks: TargetMasks | None = None

    def __post_init__(self) -> None:
        slots = self.labels.shape
        if len(slots) != 2 or self.coords.shape != (*slots, 4) or self.counts.shape != slots[:1]:
            shapes = [tuple(tensor.shape) for tensor in self.tensors()]
            raise ValueError(f"Targets needs labels [B, T], coords [B, T, 4] and counts [B], got {shapes}")
        if self.labels.is_floating_point() or self.counts.is_floating_point():
            raise ValueError(f"labels and counts must be integers, got {self.labels.dtype} and {self.counts.dtype}")
        if not self.labels.device == self.coords.device == self.counts.device:
            devices = [str(tensor.device) for tensor in self.tensors()]
            raise ValueError(f"labels, coords and counts must be on one device, got {devices}")
        if self.masks is not None:
            self._check_masks(self.masks)
        self.labels = self.labels.long()
        self.coords = self.coords.float()
        self.counts = self.counts.long()

    @classmethod
    def from_list(
        cls, targets: TargetDicts, capacity: int | None = None, *, key: str | None = None, masks: bool = False
    ) -> "Targets":
        """Packs one dict per image, each with `labels` [N] and either `boxes` or `lines` [N, 4].

        It concatenates device tensors and copies nothing from the host, so it takes the same few
        launches for any batch, never waits for the device, and can be captured in a CUDA graph.

        Args:
            targets: The dicts.
            capacity: T; by default the largest count.
            key: "boxes" or "lines", for dicts that have both; or "masks" for neither, which gives zero coords.
            masks: Whether to pack each dict's `masks` [N, H, W] too.
        """
        if len(targets) == 0:
            labels = torch.zeros(0, capacity or 0, dtype=torch.int64)
            return cls(labels, torch.zeros(*labels.shape, 4), labels.new_zeros(0))
        if masks and key is None and not {"boxes", "lines"} & set(targets[0]):
            key = "masks"
        objects = [_objects_of(target, image, key) for image, target in enumerate(targets)]
        counts = [labels.shape[0] for labels, _ in objects]
        if capacity is None:
            capacity = max(counts)
        if max(counts) > capacity:
            raise ValueError(f"image {counts.index(max(counts))} has {max(counts)} objects; capacity is {capacity}")

        _, first_coords = objects[0]
        numbers = torch.arange(capacity + 1, device=first_coords.device)
        blank_labels = numbers.new_zeros(capacity)
        blank_coords = numbers.new_zeros(capacity, 4, dtype=torch.float32)
        label_parts = []
        coord_parts = []
        for count, (labels, coords) in zip(counts, objects, strict=True):
            if count:  # an empty tensor may have any dtype
                label_parts.append(labels)
                coord_parts.append(coords)
            label_parts.append(blank_labels[count:])
            coord_parts.append(blank_coords[count:])
        return cls(
            labels=torch.cat(label_parts).view(len(targets), capacity),
            coords=torch.cat(coord_parts).view(len(targets), capacity, 4),
            counts=torch.stack([numbers[count] for count in counts]),
            masks=TargetMasks.from_list([_masks_of(own, image) for image, own in enumerate(targets)])
            if masks
            else None,
        )

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Targets":
        """Returns the same targets on a device."""
        labels, coords, counts = [tensor.to(device, non_blocking=non_blocking) for tensor in self.tensors()]
        return Targets(labels, coords, counts, None if self.masks is None else self.masks.to(device, non_blocking))

    def to_list(self, key: str = "boxes", counts: Sequence[int] | None = None) -> list[dict[str, Tensor]]:
        """Returns one dict per image. Without the host's own `counts` this waits for the device."""
        if counts is None:
            counts = counts_of(self)
        dicts = [{"labels": self.labels[image, :count]} for image, count in enumerate(counts)]
        if key != "masks":
            for image, count in enumerate(counts):
                dicts[image][key] = self.coords[image, :count]
        if self.masks is not None:
            for target, masks in zip(dicts, self.masks.values.split(list(self.masks.counts)), strict=True):
                target["masks"] = masks
        return dicts

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the labels, coords and counts."""
        return self.labels, self.coords, self.counts

    def padding(self) -> Tensor:
        """Returns boolean [B, T], True past each image's count."""
        return torch.arange(self.labels.shape[1], device=self.counts.device) >= self.counts.unsqueeze(1)

    def invalid(self, num_classes: int, *, boxes: bool) -> Tensor:
        """Returns boolean [B]: which images have a count or an object that `check` would reject."""
        bad_count = self.counts != self.counts.clamp(0, self.labels.shape[1])
        return bad_count | self._invalid_objects(num_classes, boxes).any(1)

    def check(self, num_classes: int, *, boxes: bool) -> None:
        """Raises ValueError for the first invalid object. On a GPU this waits for the device.

        Args:
            num_classes: Labels must be below this.
            boxes: Whether the coords are boxes, whose sizes must not be negative.
        """
        invalid_images = self.invalid(num_classes, boxes=boxes).nonzero()
        if len(invalid_images) == 0:
            return
        image = int(invalid_images[0])
        count = int(self.counts[image])
        capacity = self.labels.shape[1]
        if not 0 <= count <= capacity:
            raise ValueError(f"image {image}: count {count} is outside 0..{capacity}, the capacity")
        index = int(self._invalid_objects(num_classes, boxes)[image].nonzero()[0])
        label = int(self.labels[image, index])
        coords = self.coords[image, index].tolist()
        shown = f"[{', '.join(f'{value:g}' for value in coords)}]"
        if not 0 <= label < num_classes:
            cause = f"label {label} is outside 0..{num_classes - 1}"
        elif all(LOWEST_COORD <= value <= HIGHEST_COORD for value in coords):
            cause = f"box {shown} has a negative width or height; boxes are (cx, cy, w, h)"
        else:
            cause = f"coordinates {shown} are not within [-1, 2]; give them as fractions of the image size"
        raise ValueError(f"image {image}, object {index}: {cause}")

    def _check_masks(self, masks: TargetMasks) -> None:
        images, capacity = self.labels.shape
        if len(masks.counts) != images or any([count > capacity for count in masks.counts]):
            raise ValueError(f"{list(masks.counts)} masks do not fit {images} images of capacity {capacity}")
        if masks.values.device != self.labels.device:
            raise ValueError(f"the masks are on {masks.values.device}, but the labels are on {self.labels.device}")

    def _invalid_objects(self, num_classes: int, boxes: bool) -> Tensor:
        # NaN differs from itself, so it counts as out of range too.
        invalid = (self.coords != self.coords.clamp(LOWEST_COORD, HIGHEST_COORD)).any(2)
        invalid |= self.labels != self.labels.clamp(0, num_classes - 1)
        if boxes:
            invalid |= torch.minimum(self.coords[..., 2], self.coords[..., 3]) < 0
        return invalid & ~self.padding()


AnyTargets = Targets | TargetDicts


def packed(targets: AnyTargets, device: torch.device, num_classes: int, key: str, masks: bool = False) -> Targets:
    """Returns the targets as a Targets on the device, with their masks if those are asked for.

    Targets that are still on the host are checked before they leave it, since only there can an error be raised.
    """
    if not isinstance(targets, Targets):
        targets = Targets.from_list(targets, key=key, masks=masks)
    if targets.counts.device == device:
        return targets
    if on_host(targets.counts):
        targets.check(num_classes, boxes=key == "boxes")
    return targets.to(device, non_blocking=targets.counts.is_cpu)


def counts_of(targets: AnyTargets) -> list[int]:
    """Returns each image's number of targets. For a Targets on a GPU without masks, this waits for the device."""
    if isinstance(targets, Targets):
        return targets.counts.tolist() if targets.masks is None else list(targets.masks.counts)
    return [len(target["labels"]) for target in targets]


def zero_coords(shape: Sequence[int], device: torch.device) -> Tensor:
    """Returns the coords [*shape, 4] of objects that have only masks. They add nothing to a cost or a loss."""
    return constant((0.0,), device).expand(*shape, 4)


def _masks_of(target: Mapping[str, Any], image: int) -> Tensor:
    if "masks" not in target:
        raise ValueError(f"image {image}: a target needs 'masks', got {list(target)}")
    if len(target["masks"]) != len(target["labels"]):
        raise ValueError(f"image {image} has {len(target['labels'])} labels but {len(target['masks'])} masks")
    return target["masks"]


def _objects_of(target: Mapping[str, Any], image: int, key: str | None) -> tuple[Tensor, Tensor]:
    if key is None:
        key = "lines" if "lines" in target and "boxes" not in target else "boxes"
    if "labels" not in target or key not in target:
        raise ValueError(f"image {image}: a target needs 'labels' and {key!r}, got {list(target)}")
    labels = target["labels"]
    coords = zero_coords(labels.shape, labels.device) if key == "masks" else target[key]
    if labels.dim() != 1 or (coords.shape != (labels.shape[0], 4) and labels.numel() + coords.numel() > 0):
        shapes = f"{tuple(labels.shape)} and {tuple(coords.shape)}"
        raise ValueError(f"image {image}: labels and {key} must have shapes [N] and [N, 4], got {shapes}")
    return labels, coords

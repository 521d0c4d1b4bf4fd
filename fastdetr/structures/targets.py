"""A batch's ground truth, padded to one size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastdetr.runtime.backends import on_host

# Augmentation may push a box a little past the image; anything further is in the wrong units.
LOWEST_COORD = -1.0
HIGHEST_COORD = 2.0
# One dict per image, as the original DETR's datasets give them.
TargetDicts = Sequence[Mapping[str, Any]]


@dataclass
class Targets:
    """Ground truth padded to a fixed capacity T. Entries past an image's count are ignored.

    Attributes:
        labels: int64 [B, T].
        coords: fp32 [B, T, 4]: boxes (cx, cy, w, h) or segments (x1, y1, x2, y2), relative to the image.
        counts: int64 [B].
    """

    labels: Tensor
    coords: Tensor
    counts: Tensor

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
        self.labels = self.labels.long()
        self.coords = self.coords.float()
        self.counts = self.counts.long()

    @classmethod
    def from_list(cls, targets: TargetDicts, capacity: int | None = None, *, key: str | None = None) -> "Targets":
        """Packs one dict per image, each with `labels` [N] and either `boxes` or `lines` [N, 4].

        It concatenates device tensors and copies nothing from the host, so it takes the same few
        launches for any batch, never waits for the device, and can be captured in a CUDA graph.

        Args:
            targets: The dicts.
            capacity: T; by default the largest count.
            key: "boxes" or "lines", for dicts that have both.
        """
        if len(targets) == 0:
            labels = torch.zeros(0, capacity or 0, dtype=torch.int64)
            return cls(labels, torch.zeros(*labels.shape, 4), labels.new_zeros(0))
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
        )

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Targets":
        """Returns the same targets on a device."""
        return Targets(*[tensor.to(device, non_blocking=non_blocking) for tensor in self.tensors()])

    def to_list(self, key: str = "boxes", counts: Sequence[int] | None = None) -> list[dict[str, Tensor]]:
        """Returns one dict per image. Without the host's own `counts` this waits for the device."""
        if counts is None:
            counts = self.counts.tolist()
        return [
            {"labels": self.labels[image, :count], key: self.coords[image, :count]}
            for image, count in enumerate(counts)
        ]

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

    def _invalid_objects(self, num_classes: int, boxes: bool) -> Tensor:
        # NaN differs from itself, so it counts as out of range too.
        invalid = (self.coords != self.coords.clamp(LOWEST_COORD, HIGHEST_COORD)).any(2)
        invalid |= self.labels != self.labels.clamp(0, num_classes - 1)
        if boxes:
            invalid |= torch.minimum(self.coords[..., 2], self.coords[..., 3]) < 0
        return invalid & ~self.padding()


AnyTargets = Targets | TargetDicts


def packed(targets: AnyTargets, device: torch.device, num_classes: int, key: str) -> Targets:
    """Returns the targets as a Targets on the device.

    Targets that are still on the host are checked before they leave it, since only there can an error be raised.
    """
    if not isinstance(targets, Targets):
        targets = Targets.from_list(targets, key=key)
    if targets.counts.device == device:
        return targets
    if on_host(targets.counts):
        targets.check(num_classes, boxes=key == "boxes")
    return targets.to(device, non_blocking=targets.counts.is_cpu)


def counts_of(targets: AnyTargets) -> list[int]:
    """Returns each image's number of targets. For a Targets on a GPU this waits for the device."""
    if isinstance(targets, Targets):
        return targets.counts.tolist()
    return [len(target["labels"]) for target in targets]


def _objects_of(target: Mapping[str, Any], image: int, key: str | None) -> tuple[Tensor, Tensor]:
    if key is None:
        key = "lines" if "lines" in target and "boxes" not in target else "boxes"
    if "labels" not in target or key not in target:
        raise ValueError(f"image {image}: a target needs 'labels' and {key!r}, got {list(target)}")
    labels = target["labels"]
    coords = target[key]
    if labels.dim() != 1 or (coords.shape != (labels.shape[0], 4) and labels.numel() + coords.numel() > 0):
        shapes = f"{tuple(labels.shape)} and {tuple(coords.shape)}"
        raise ValueError(f"image {image}: labels and {key} must have shapes [N] and [N, 4], got {shapes}")
    return labels, coords

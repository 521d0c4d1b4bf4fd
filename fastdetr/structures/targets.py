"""A batch's ground truth, padded to one size."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Augmentation may push a box a little past the image; anything further is in the wrong units.
LOWEST_COORD, HIGHEST_COORD = -1.0, 2.0


@dataclass
class Targets:
    """Ground truth padded to a fixed capacity T. Entries past an image's count are ignored."""

    labels: Tensor  # int64 [B, T]
    coords: Tensor  # [B, T, 4]: boxes (cx, cy, w, h) or segments (x1, y1, x2, y2), relative to the image
    counts: Tensor  # int64 [B]

    def __post_init__(self) -> None:
        shapes = [tuple(self.labels.shape), tuple(self.coords.shape), tuple(self.counts.shape)]
        if len(shapes[0]) != 2 or shapes[1] != (*shapes[0], 4) or shapes[2] != shapes[0][:1]:
            raise ValueError(f"Targets needs labels [B, T], coords [B, T, 4] and counts [B], got {shapes}")
        if self.labels.is_floating_point() or self.counts.is_floating_point():
            raise ValueError(f"labels and counts must be integers, got {self.labels.dtype} and {self.counts.dtype}")
        self.labels, self.coords, self.counts = self.labels.long(), self.coords.float(), self.counts.long()

    @classmethod
    def from_list(
        cls, targets: Sequence[Mapping[str, Any]], capacity: int | None = None, *, key: str | None = None
    ) -> "Targets":
        """From one dict per image, with `labels` and either `boxes` or `lines`; `key` says which if it has both.

        It concatenates device tensors and copies nothing from the host, so it takes the same few
        launches for any batch, never synchronises, and can be captured in a CUDA graph.
        """
        if len(targets) == 0:
            labels = torch.zeros(0, capacity or 0, dtype=torch.int64)
            return cls(labels, torch.zeros(*labels.shape, 4), labels.new_zeros(0))
        objects = [_objects_of(target, image, key) for image, target in enumerate(targets)]
        counts = [labels.shape[0] for labels, _ in objects]
        capacity = max(counts) if capacity is None else capacity
        if max(counts) > capacity:
            raise ValueError(f"image {counts.index(max(counts))} has {max(counts)} objects; capacity is {capacity}")
        label_parts, coord_parts, count_parts = [], [], []
        for count, (labels, coords), (blank_labels, blank_coords, number) in zip(
            counts, objects, _fillers(counts, capacity, objects[0][1]), strict=True
        ):
            label_parts += [labels, blank_labels] if count else [blank_labels]
            coord_parts += [coords, blank_coords] if count else [blank_coords]
            count_parts.append(number)
        shape = len(targets), capacity
        return cls(torch.cat(label_parts).view(shape), torch.cat(coord_parts).view(*shape, 4), torch.cat(count_parts))

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Targets":
        return Targets(*[part.to(device, non_blocking=non_blocking) for part in self.tensors()])

    def to_list(self, key: str = "boxes", counts: Sequence[int] | None = None) -> list[dict[str, Tensor]]:
        """One dict per image. Without the host's own `counts` this waits for the device."""
        counts = self.counts.tolist() if counts is None else counts
        return [{"labels": self.labels[image, :n], key: self.coords[image, :n]} for image, n in enumerate(counts)]

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.labels, self.coords, self.counts

    def padding(self) -> Tensor:
        """Boolean [B, T], True past each image's count."""
        return torch.arange(self.labels.shape[1], device=self.counts.device) >= self.counts.unsqueeze(1)

    def invalid(self, num_classes: int, *, boxes: bool) -> Tensor:
        """Boolean [B]: which images have a count or an object that `check` would reject."""
        positions = torch.arange(self.labels.shape[1], device=self.counts.device)
        return _faults(*self.tensors(), positions, num_classes, boxes)[1]

    def check(self, num_classes: int, *, boxes: bool) -> None:
        """Raises ValueError for the first invalid object. On a GPU this waits for the device."""
        # NumPy has a fraction of torch's cost per call.
        labels, all_coords, counts = (tensor.numpy(force=True) for tensor in self.tensors())
        if _all_below(labels, num_classes) and _all_below(counts, labels.shape[1] + 1) and _all_inside(all_coords):
            return  # the usual case, in fewer calls
        objects, images = _faults(labels, all_coords, counts, np.arange(labels.shape[1]), num_classes, boxes)
        if not images.any():
            return
        image = int(images.argmax())
        count, capacity = int(self.counts[image]), self.labels.shape[1]
        if not 0 <= count <= capacity:
            raise ValueError(f"image {image}: count {count} is outside 0..{capacity}, the capacity")
        index = int(objects[image].argmax())
        label, coords = int(self.labels[image, index]), self.coords[image, index].tolist()
        shown = f"[{', '.join(f'{value:g}' for value in coords)}]"
        if not 0 <= label < num_classes:
            cause = f"label {label} is outside 0..{num_classes - 1}"
        elif all(LOWEST_COORD <= value <= HIGHEST_COORD for value in coords):
            cause = f"box {shown} has a negative width or height; boxes are (cx, cy, w, h)"
        else:
            cause = f"coordinates {shown} are not within [-1, 2]; give them as fractions of the image size"
        raise ValueError(f"image {image}, object {index}: {cause}")


def _fillers(counts: list[int], capacity: int, like: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For each image, the labels and coords that fill it up, and its count as a tensor."""
    if like.is_cpu and not torch.compiler.is_compiling():
        return [_host_filler(count, capacity) for count in counts]
    numbers = torch.arange(capacity + 1, device=like.device)
    labels, coords = numbers.new_zeros(capacity), numbers.new_zeros(capacity, 4, dtype=torch.float32)
    return [(labels[count:], coords[count:], numbers[count : count + 1]) for count in counts]


@functools.lru_cache(maxsize=4096)
def _host_filler(count: int, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
    number = torch.tensor([count], device="cpu")
    return number.new_zeros(capacity - count), number.new_zeros(capacity - count, 4, dtype=torch.float32), number


def _all_below(integers: np.ndarray, limit: int) -> bool:
    return int(integers.view(np.uint64).max(initial=0)) < limit  # unsigned, a negative number is the largest


def _all_inside(coords: np.ndarray) -> bool:
    return coords.min(initial=0) >= 0 and coords.max(initial=0) <= HIGHEST_COORD


def _faults(labels: Any, coords: Any, counts: Any, positions: Any, num_classes: int, boxes: bool) -> tuple[Any, Any]:
    """The invalid objects [B, T] and images [B], of tensors or of arrays."""
    valid = (coords >= LOWEST_COORD) & (coords <= HIGHEST_COORD)
    if boxes:
        valid[..., 2:] &= coords[..., 2:] >= 0
    objects = ~(valid.all(2) & (labels >= 0) & (labels < num_classes)) & (positions < counts[:, None])
    return objects, objects.any(1) | (counts < 0) | (counts > len(positions))


def _objects_of(target: Mapping[str, Any], image: int, key: str | None) -> tuple[Tensor, Tensor]:
    key = key or ("lines" if "lines" in target and "boxes" not in target else "boxes")
    if "labels" not in target or key not in target:
        raise ValueError(f"image {image}: a target needs 'labels' and {key!r}, got {list(target)}")
    labels, coords = target["labels"], target[key]
    if labels.dim() != 1 or (coords.shape != (labels.shape[0], 4) and labels.numel() + coords.numel() > 0):
        shapes = f"{tuple(labels.shape)} and {tuple(coords.shape)}"
        raise ValueError(f"image {image}: labels and {key} must have shapes [N] and [N, 4], got {shapes}")
    return labels, coords

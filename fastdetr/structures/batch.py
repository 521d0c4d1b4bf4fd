"""Images and their ground truth, from the loader to the model."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastdetr.runtime.constants import constant
from fastdetr.structures.nested import NestedTensor, outside
from fastdetr.structures.targets import Targets


@dataclass
class Batch:
    pixels: Tensor  # uint8 [B, 3, H, W], which is a quarter of the bytes to move
    extents: Tensor  # int64 [B, 2]: each image's height and width within `pixels`
    targets: Targets | None = None
    # The rest stays behind when a CUDA graph runs the model, which then must not need it.
    sizes: list[tuple[int, int]] | None = None  # `extents` on the host
    original_sizes: list[tuple[int, int]] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    indices: list[int] = field(default_factory=list)
    extras: dict[str, list[Tensor]] = field(default_factory=dict)  # per image: masks, proposals

    def tensors(self) -> tuple[Tensor, ...]:
        return self.pixels, self.extents, *(self.targets.tensors() if self.targets else ())

    @classmethod
    def from_tensors(cls, pixels: Tensor, extents: Tensor, *targets: Tensor) -> "Batch":
        if not targets:
            return cls(pixels, extents, None)
        labels, coords, counts = targets
        return cls(pixels, extents, Targets(labels, coords, counts))

    def to(self, device: torch.device | str) -> "Batch":
        return self._mapped(lambda tensor: tensor.to(device, non_blocking=tensor.is_cpu))

    def pin_memory(self) -> "Batch":
        return self._mapped(Tensor.pin_memory)

    def _mapped(self, move: Callable[[Tensor], Tensor]) -> "Batch":
        moved = Batch.from_tensors(*[move(tensor) for tensor in self.tensors()])
        extras = {name: [move(tensor) for tensor in tensors] for name, tensors in self.extras.items()}
        return dataclasses.replace(
            self, pixels=moved.pixels, extents=moved.extents, targets=moved.targets, extras=extras
        )

    def normalised(self, mean: Sequence[float], std: Sequence[float]) -> NestedTensor:
        """fp32, with zeros on the padding."""
        offset, scale = (
            constant(tuple(255 * v for v in values), self.pixels.device)[:, None, None] for values in (mean, std)
        )
        images = (self.pixels - offset).div_(scale)
        if self.sizes is not None and all(size == self.pixels.shape[2:] for size in self.sizes):
            return NestedTensor(images, None, self.sizes)
        mask = outside(self.extents, *self.pixels.shape[2:])
        return NestedTensor(images.masked_fill_(mask[:, None], 0), mask, self.sizes)

    def target_dicts(self, key: str = "boxes") -> list[dict[str, Tensor]]:
        assert self.targets is not None
        dicts = self.targets.to_list(key, self.counts)
        return [
            {**target, **{name: values[image] for name, values in self.extras.items()}}
            for image, target in enumerate(dicts)
        ]

"""Images of different sizes, padded into one batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class NestedTensor:
    """Images [B, C, H, W] padded to one size, and a mask [B, H, W] that is True on the padding."""

    tensors: Tensor
    mask: Tensor | None = None
    # Each image's (height, width), where the host knows them. It saves the mask head a synchronisation.
    sizes: list[tuple[int, int]] | None = None

    @classmethod
    def from_list(cls, images: Sequence[Tensor]) -> "NestedTensor":
        """Pads [C, H, W] images at the bottom and right."""
        tensors = stack_padded(images)
        mask = tensors.new_ones(len(images), *tensors.shape[2:], dtype=torch.bool)
        for index, image in enumerate(images):
            mask[index, : image.shape[1], : image.shape[2]].fill_(False)
        return cls(tensors, mask, [(image.shape[1], image.shape[2]) for image in images])

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "NestedTensor":
        mask = None if self.mask is None else self.mask.to(device, non_blocking=non_blocking)
        return NestedTensor(self.tensors.to(device, non_blocking=non_blocking), mask, self.sizes)

    def decompose(self) -> tuple[Tensor, Tensor | None]:
        return self.tensors, self.mask


def stack_padded(images: Sequence[Tensor], grid: int = 1) -> Tensor:
    """[B, C, H, W] in channels-last memory, with H and W rounded up to multiples of `grid`."""
    if len(images) == 0 or any([image.dim() != 3 for image in images]):
        raise ValueError(f"expected images of shape [C, H, W], got {[tuple(image.shape) for image in images]}")
    height, width = [(max([image.shape[dim] for image in images]) + grid - 1) // grid * grid for dim in (1, 2)]
    tensors = images[0].new_zeros(len(images), height, width, images[0].shape[0]).permute(0, 3, 1, 2)
    for index, image in enumerate(images):
        tensors[index, :, : image.shape[1], : image.shape[2]] = image
    return tensors


def enclosing_sizes(mask: Tensor) -> Tensor:
    """[B, 2]: the height and width of the top-left rectangle that holds all that is not padding."""
    real = (~mask).to(torch.uint8)
    lines = real.amax(2), real.amax(1)
    return torch.stack([(line * torch.arange(1, line.shape[1] + 1, device=mask.device)).amax(1) for line in lines], 1)


def outside(sizes: Tensor, height: int, width: int) -> Tensor:
    """The padding mask [B, height, width] of images with `sizes` [B, 2]."""
    rows, columns = torch.arange(height, device=sizes.device), torch.arange(width, device=sizes.device)
    return (rows[:, None] >= sizes[:, 0, None, None]) | (columns >= sizes[:, 1, None, None])


def as_nested(samples: Any) -> NestedTensor:
    """A batch tensor, a list of images, or anyone's NestedTensor. No mask means no padding."""
    if isinstance(samples, NestedTensor):
        return samples
    if hasattr(samples, "decompose"):
        return NestedTensor(*samples.decompose())
    if isinstance(samples, Tensor):
        if samples.dim() != 4:
            raise ValueError(f"expected a batch of shape [B, C, H, W], got {tuple(samples.shape)}")
        return NestedTensor(samples)
    nested = NestedTensor.from_list(samples)
    return NestedTensor(nested.tensors) if all([i.shape == samples[0].shape for i in samples]) else nested

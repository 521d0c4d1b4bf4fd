"""Feature maps with their padding masks and position encodings."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdetr.config import ModelConfig
from fastdetr.cpu.onednn import prefers_onednn
from fastdetr.nn.positions import LearnedPositions, SinePositions
from fastdetr.nn.resnet import ResNet
from fastdetr.nn.stock import has_hooks
from fastdetr.structures.nested import NestedTensor, enclosing_sizes, outside

_PIXELS_AN_EXTRA_PASS_COSTS = 50_000


class Backbone(nn.Module):
    """Turns images into feature maps, each with its padding mask.

    Args:
        body: A ResNet, or a user's module that maps [B, 3, H, W] to one feature map and has `num_channels`.
        levels: The ResNet's stages to return, from 0.
        isolate_padding: Whether a ResNet gives each image the features that it would have alone.
    """

    def __init__(self, body: Any, levels: Sequence[int], isolate_padding: bool) -> None:
        super().__init__()
        if isinstance(body, ResNet):
            self.channels = [body.channels[level] for level in levels]
        elif hasattr(body, "num_channels") and len(levels) == 1:
            self.channels = [body.num_channels]
        else:
            raise ValueError("a custom backbone needs a num_channels attribute, and serves box detection only")
        self.body = body
        self.levels = list(levels)
        self.isolate_padding = isolate_padding

    def forward(self, samples: NestedTensor) -> dict[str, NestedTensor]:
        """Returns {"0": features, ...}, with one map [B, C, h, w] for each of `levels`."""
        images, mask = samples.decompose()
        if mask is None:
            features = [NestedTensor(grid) for grid in self._maps(images)]
        elif self.isolate_padding and isinstance(self.body, ResNet):
            features = self._isolated(images, mask)
        else:
            features = [NestedTensor(grid, _resized(mask, grid)) for grid in self._maps(images)]
        return {str(index): feature for index, feature in enumerate(features)}

    def _maps(self, images: Tensor, *resnet_arguments: Any) -> list[Tensor]:
        if not isinstance(self.body, ResNet):
            return [self.body(images)]
        maps = self.body(images, *resnet_arguments)
        return [maps[level] for level in self.levels]

    def _isolated(self, images: Tensor, mask: Tensor) -> list[NestedTensor]:
        sizes = enclosing_sizes(mask)
        strides = [self.body.strides[level] for level in self.levels]
        if prefers_onednn(images) and self._cropping_pays(images, sizes):
            maps = self._maps_of_crops(images, sizes.tolist(), strides)
        else:
            maps = self._maps(images, ~outside(sizes, *images.shape[2:]))
        return [
            NestedTensor(grid, _own_mask(mask, sizes, stride, grid)) for grid, stride in zip(maps, strides, strict=True)
        ]

    def _cropping_pays(self, images: Tensor, sizes: Tensor) -> bool:
        if len(sizes) == 0 or not sizes.all():
            return False
        if any(has_hooks(part) for part in self.body.modules()):  # a hook expects one call, with the whole batch
            return False
        padding = images[:, 0].numel() - int(sizes.prod(1).sum())
        extra_passes = 0 if (sizes == sizes[0]).all() else len(sizes) - 1
        return padding >= extra_passes * _PIXELS_AN_EXTRA_PASS_COSTS

    def _maps_of_crops(self, images: Tensor, sizes: list[list[int]], strides: list[int]) -> list[Tensor]:
        """A CPU gains little from a batch, so it takes each image cropped and skips the padding."""
        if all(size == sizes[0] for size in sizes):
            height, width = sizes[0]
            crops = [images[..., :height, :width]]
        else:
            crops = [image[None, :, :height, :width] for image, (height, width) in zip(images, sizes, strict=True)]
        foldings = self.body.fold()
        maps_by_crop = [self._maps(crop, None, foldings) for crop in crops]
        maps = []
        for parts, stride in zip(zip(*maps_by_crop, strict=True), strides, strict=True):
            height = math.ceil(images.shape[2] / stride)
            width = math.ceil(images.shape[3] / stride)
            padded = [F.pad(part, (0, width - part.shape[3], 0, height - part.shape[2])) for part in parts]
            maps.append(torch.cat(padded))
        return maps


def _resized(mask: Tensor, grid: Tensor) -> Tensor:
    return F.interpolate(mask[None].float(), grid.shape[2:])[0].bool()


def _own_mask(mask: Tensor, sizes: Tensor, stride: int, grid: Tensor) -> Tensor:
    """Each image's mask, cropped to its size and resized to its own features, then padded again."""
    own_sizes = (sizes + (stride - 1)) // stride
    steps = sizes / own_sizes.clamp(min=1)

    def nearest_pixels(axis: int) -> Tensor:
        places = torch.arange(grid.shape[2 + axis], device=mask.device) * steps[:, axis, None]
        return places.long().clamp(max=mask.shape[1 + axis] - 1)

    pixels = nearest_pixels(0)[:, :, None] * mask.shape[2] + nearest_pixels(1)[:, None, :]
    sampled = mask.flatten(1).gather(1, pixels.flatten(1))
    return sampled.unflatten(1, grid.shape[2:]) | outside(own_sizes, *grid.shape[2:])


class Joiner(nn.Sequential):
    """The backbone, then the position encoding, under the original's keys "0" and "1".

    Args:
        config: Chooses the ResNet and the kind of position encoding.
        levels: The ResNet's stages to return, from 0.
        body: A user's module in place of the ResNet.
    """

    def __init__(self, config: ModelConfig, levels: Sequence[int], body: nn.Module | None = None) -> None:
        if body is None:
            body = ResNet(config.backbone, config.dilation)
        backbone = Backbone(body, levels, config.isolate_padding)
        positions = SinePositions if config.position_embedding == "sine" else LearnedPositions
        super().__init__(backbone, positions(config.hidden_dim))
        self.channels: list[int] = backbone.channels
        self.num_channels = self.channels[-1]

    def features(self, samples: NestedTensor) -> list[NestedTensor]:
        """Returns each level's map [B, C, h, w] with its padding mask."""
        return list(self[0](samples).values())

    def forward(self, samples: NestedTensor) -> tuple[list[NestedTensor], list[Tensor]]:
        """Returns the features, and each level's position encodings [B, D, h, w]."""
        features = self.features(samples)
        return features, [self[1](feature) for feature in features]

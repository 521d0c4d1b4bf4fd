"""Feature maps with their padding masks and position encodings."""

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
    """Images to {"0": features, ...}, one entry for each of the body's `levels`.

    A user's own body maps [B, 3, H, W] to one feature map and has a `num_channels` attribute.
    """

    def __init__(self, body: Any, levels: Sequence[int], isolate_padding: bool) -> None:
        super().__init__()
        if not isinstance(body, ResNet) and not (hasattr(body, "num_channels") and len(levels) == 1):
            raise ValueError("a custom backbone needs a num_channels attribute, and serves box detection only")
        self.body, self.levels, self.isolate_padding = body, list(levels), isolate_padding
        self.channels = [body.channels[level] for level in levels] if isinstance(body, ResNet) else [body.num_channels]

    def forward(self, samples: NestedTensor) -> dict[str, NestedTensor]:
        images, mask = samples.decompose()
        if mask is not None and self.isolate_padding and isinstance(self.body, ResNet):
            features = self._isolated(images, mask)
        else:
            maps = self.body(images)
            maps = [maps[level] for level in self.levels] if isinstance(self.body, ResNet) else [maps]
            features = [NestedTensor(grid, None if mask is None else _resized(mask, grid)) for grid in maps]
        return {str(index): feature for index, feature in enumerate(features)}

    def _isolated(self, images: Tensor, mask: Tensor) -> list[NestedTensor]:
        sizes = enclosing_sizes(mask)
        strides = [self.body.strides[level] for level in self.levels]
        if prefers_onednn(images) and self._cropping_pays(images, sizes):
            maps = self._without_padding(images, sizes.tolist(), strides)
        else:
            all_maps = self.body(images, ~outside(sizes, *images.shape[2:]))
            maps = [all_maps[level] for level in self.levels]
        return [
            NestedTensor(grid, _own_mask(mask, sizes, stride, grid)) for grid, stride in zip(maps, strides, strict=True)
        ]

    def _cropping_pays(self, images: Tensor, sizes: Tensor) -> bool:
        padding = images[:, 0].numel() - int(sizes.prod(1).sum())
        passes = 0 if (sizes == sizes[:1]).all() else len(sizes) - 1
        watched = any(has_hooks(part) for part in self.body.modules())
        return padding >= passes * _PIXELS_AN_EXTRA_PASS_COSTS and len(sizes) > 0 and bool(sizes.all()) and not watched

    def _without_padding(self, images: Tensor, sizes: list[list[int]], strides: list[int]) -> list[Tensor]:
        """A CPU gains little from a batch, so it takes each image cropped and skips the padding."""
        foldings = self.body.fold()
        if all(size == sizes[0] for size in sizes):
            results = [self.body(images[..., : sizes[0][0], : sizes[0][1]], None, foldings)]
        else:
            results = [
                self.body(image[None, :, :h, :w], None, foldings) for image, (h, w) in zip(images, sizes, strict=True)
            ]
        maps = []
        for level, stride in zip(self.levels, strides, strict=True):
            height, width = (-(-length // stride) for length in images.shape[2:])
            parts = [result[level] for result in results]
            maps.append(
                torch.cat([F.pad(part, (0, width - part.shape[3], 0, height - part.shape[2])) for part in parts])
            )
        return maps


def _resized(mask: Tensor, grid: Tensor) -> Tensor:
    return F.interpolate(mask[None].float(), grid.shape[2:])[0].bool()


def _own_mask(mask: Tensor, sizes: Tensor, stride: int, grid: Tensor) -> Tensor:
    """Each image's mask, cropped to its size and resized to its own features, then padded again."""
    own_sizes = (sizes + (stride - 1)) // stride
    steps = sizes / own_sizes.clamp(min=1)
    rows, columns = [
        (torch.arange(grid.shape[2 + axis], device=mask.device) * steps[:, axis, None])
        .long()
        .clamp(max=mask.shape[1 + axis] - 1)
        for axis in (0, 1)
    ]
    sampled = mask.flatten(1).gather(1, (rows[:, :, None] * mask.shape[2] + columns[:, None, :]).flatten(1))
    return sampled.unflatten(1, grid.shape[2:]) | outside(own_sizes, *grid.shape[2:])


class Joiner(nn.Sequential):
    """The backbone, then the position encoding, under the original's keys "0" and "1"."""

    def __init__(self, config: ModelConfig, levels: Sequence[int], body: nn.Module | None = None) -> None:
        body = ResNet(config.backbone, config.dilation) if body is None else body
        positions = SinePositions if config.position_embedding == "sine" else LearnedPositions
        super().__init__(Backbone(body, levels, config.isolate_padding), positions(config.hidden_dim))
        self.channels: list[int] = self[0].channels  # type: ignore[assignment]
        self.num_channels = self.channels[-1]

    def features(self, samples: NestedTensor) -> list[NestedTensor]:
        return list(self[0](samples).values())

    def forward(self, samples: NestedTensor) -> tuple[list[NestedTensor], list[Tensor]]:
        features = self.features(samples)
        return features, [self[1](feature) for feature in features]

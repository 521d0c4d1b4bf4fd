"""Multi-scale deformable attention (Zhu et al., 2021): each query sums values sampled at a few points of each level.

B images, Q queries, M heads of D channels, L levels with S pixels in all, and P points in all.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdetr.reference.precision import at_least_fp32


class Inputs(NamedTuple):
    value: Tensor  # [B, S, M, D]: the levels one after another, each row by row
    locations: Tensor  # [B, Q, M, P, 2] as (x, y), level by level. With references, these are offsets.
    weights: Tensor  # [B, Q, M, P]. With references, these are logits.
    references: Tensor | None  # [B, Q, L or 1, 2] points, or [B, Q, L or 1, 4] boxes
    point_scales: Tensor | None  # [P], in place of 1 / the number of points on each point's level
    heights: list[int]
    widths: list[int]
    points_per_level: list[int]
    offset_scale: float
    discrete: bool
    repeatable: bool  # whether a GPU must give the same bits on every run


def deformable_attention(inputs: Inputs) -> Tensor:
    """Returns [B, Q, M * D] in the dtype of the value. A location that is not finite gives its head NaN."""
    value = at_least_fp32(inputs.value)
    locations = inputs.locations.to(value.dtype)
    weights = inputs.weights.to(value.dtype)
    if inputs.references is not None:
        locations = _locations_from_offsets(locations, inputs.references.to(value.dtype), inputs)
        weights = weights.softmax(-1)
    # On a GPU, grid_sample would read NaN as a point off the map.
    nan_unless_finite = (locations - locations).sum(-1).detach()
    weights = weights + nan_unless_finite

    batch, queries, heads = weights.shape[:3]
    channels = value.shape[-1]
    sizes = list(zip(inputs.heights, inputs.widths, strict=True))
    # Each head of each image is an image of its own from here on.
    maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([height * width for height, width in sizes], dim=2)
    level_locations = locations.transpose(1, 2).flatten(0, 1).split(inputs.points_per_level, dim=2)
    level_weights = weights.transpose(1, 2).flatten(0, 1).split(inputs.points_per_level, dim=2)
    sample = _sample_discrete if inputs.discrete else _sample_bilinear
    total = value.new_zeros(())
    for level, size in enumerate(sizes):
        samples = sample(maps[level].unflatten(2, size), level_locations[level])  # [B * M, D, Q, P_l]
        total = total + (samples * level_weights[level][:, None]).sum(-1)
    output = total.reshape(batch, heads * channels, queries).transpose(1, 2)
    return output.to(inputs.value.dtype).contiguous()


def _locations_from_offsets(offsets: Tensor, references: Tensor, inputs: Inputs) -> Tensor:
    """An offset from a point is in pixels of its level. An offset from a box is a share of the box's size."""
    references = references.expand(-1, -1, len(inputs.heights), -1)
    counts = inputs.points_per_level
    locations = []
    for level, level_offsets in enumerate(offsets.split(counts, dim=3)):
        reference = references[:, :, level, None, None]
        if reference.shape[-1] == 2:
            offset_x, offset_y = level_offsets.unbind(-1)
            step = torch.stack([offset_x / inputs.widths[level], offset_y / inputs.heights[level]], dim=-1)
        elif inputs.point_scales is None:
            step = level_offsets / counts[level] * reference[..., 2:] * inputs.offset_scale
        else:
            scales = inputs.point_scales.split(counts)[level]
            step = level_offsets * scales[:, None] * reference[..., 2:] * inputs.offset_scale
        locations.append(reference[..., :2] + step)
    return torch.cat(locations, dim=3)


def _sample_bilinear(maps: Tensor, locations: Tensor) -> Tensor:
    """Reads maps [N, D, H, W] at locations [N, Q, P, 2], with zeros off the map."""
    return F.grid_sample(maps, 2 * locations - 1, mode="bilinear", padding_mode="zeros", align_corners=False)


def _sample_discrete(maps: Tensor, locations: Tensor) -> Tensor:
    """Reads one pixel for each location, as RT-DETRv2 defines it: half a pixel past the nearest, and on the map."""
    channels, height, width = maps.shape[1:]
    x, y = locations.unbind(-1)
    # Clamped again as integers, since NaN may become any integer.
    column = (x * width + 0.5).clamp(0, width).long().clamp(0, width - 1)
    row = (y * height + 0.5).clamp(0, height).long().clamp(0, height - 1)
    pixels = (row * width + column).flatten(1)
    samples = maps.flatten(2).gather(2, pixels[:, None].expand(-1, channels, -1))
    return samples.unflatten(2, x.shape[1:])

"""Reading masks at points, as `grid_sample` does with zeros outside and `align_corners=False`, in any dtype."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastdetr.reference.precision import at_least_fp32

# Takes masks [N, h, w] and points [N or 1, K, 2], and returns their bilinear samples [N, K].
SampleEach = Callable[[Tensor, Tensor], Tensor]


def sample(masks: Tensor, rows: Tensor, points: Tensor, nearest: bool = False) -> Tensor:
    """Returns the values [..., K] of some masks at points. Only the pixels that are read are converted.

    Args:
        masks: [N, H, W].
        rows: [...], which of the masks to read.
        points: [..., K, 2] as (x, y), where the mask spans 0 to 1. They broadcast with `rows`.
        nearest: Whether to read the nearest pixel, in place of mixing four.
    """
    _, height, width = masks.shape
    columns = _neighbours(points[..., 0], width, nearest)
    values = points.new_zeros(())
    for line, line_weight in _neighbours(points[..., 1], height, nearest):
        line_start = (rows[..., None] * height + line) * width
        for column, column_weight in columns:
            values = values + masks.take(line_start + column) * (line_weight * column_weight)
    return values


def sample_each(masks: Tensor, points: Tensor) -> Tensor:
    """The plain `SampleEach`."""
    return sample(masks, torch.arange(masks.shape[0], device=masks.device), points)


def paired_masks(masks: Tensor, pairs: Tensor) -> Tensor:
    """Returns the predictions [P, h, w] among `masks` [B, Q, h, w] that pairs [3, P] name, in at least fp32."""
    images, queries = masks.shape[:2]
    rows = pairs[0].clamp(0, images - 1) * queries + pairs[1].clamp(0, queries - 1)
    return at_least_fp32(masks.flatten(0, 1).index_select(0, rows))


def _neighbours(coordinate: Tensor, size: int, nearest: bool) -> list[tuple[Tensor, Tensor]]:
    """The pixels that count along one axis, each with its weight. A pixel off the mask has none."""
    position = coordinate * size - 0.5
    if nearest:
        weighted = [(position.round(), torch.ones_like(position))]
    else:
        low = position.floor()
        weighted = [(low, 1 - (position - low)), (low + 1, position - low)]
    neighbours = []
    for pixel, weight in weighted:
        inside = pixel.long().clamp(0, size - 1)
        neighbours.append((inside, weight * (inside == pixel)))
    return neighbours

"""Batches of similar sizes, so that little of each is padding."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fastdetr.config import Size
from fastdetr.structures.batch import Batch
from fastdetr.structures.targets import Targets

# A CUDA graph serves one capacity, and a spare column costs next to nothing.
_SMALLEST_GRAPH_CAPACITY = 128


def bucket_grid(image_size: int) -> int:
    """Padded sizes are multiples of this when CUDA graphs run: 96 pixels at the usual 800."""
    return 32 * max(1, round(image_size / 267))


def by_size(sizes: Sequence[Size], grid: int) -> np.ndarray:
    """Returns an order of the sizes in which neighbours are alike. Within a bucket, the given order stays."""
    heights, widths = np.array(sizes, np.int64).reshape(-1, 2).T
    short = np.ceil(np.minimum(heights, widths) / grid)
    long = np.ceil(np.maximum(heights, widths) / grid)
    upright = heights > widths
    # Each key runs back and forth, so that a batch that spans two buckets has similar ones.
    return np.lexsort((np.where(short % 2, long, -long), np.where(upright, -short, short), upright))


def collate(
    images: Sequence[Tensor],
    extras: Sequence[Mapping[str, Tensor]],
    original_sizes: list[Size],
    indices: list[int],
    grid: int | None,
    fixed_size: Size | None = None,
) -> Batch:
    """Pads uint8 images [3, H, W] into one batch.

    Args:
        extras: each image's target, if it has one, and its masks or proposals.
        original_sizes: each image's size before it was resized.
        indices: each image's position in its dataset.
        grid: for CUDA graphs, which need few shapes. The padded size is a multiple of it.
        fixed_size: the padded size, for a model that takes only one.
    """
    sizes = [(image.shape[1], image.shape[2]) for image in images]
    height, width = fixed_size or _padded_size(sizes, grid or 1)
    pixels = images[0].new_zeros(len(images), height, width, 3).permute(0, 3, 1, 2)  # channels-last
    for padded, image in zip(pixels, images, strict=True):
        padded[:, : image.shape[1], : image.shape[2]] = image

    batch = Batch(pixels, extents=torch.tensor(sizes), sizes=sizes, original_sizes=original_sizes, indices=indices)
    batch.extras = {name: [own[name] for own in extras] for name in ("masks", "proposals") if name in extras[0]}
    if "labels" in extras[0]:
        batch.counts = [len(own["labels"]) for own in extras]
        batch.targets = Targets.from_list(extras, _graph_capacity(max(batch.counts)) if grid else None)
    return batch


def _padded_size(sizes: Sequence[Size], grid: int) -> Size:
    height, width = (max(sides) for sides in zip(*sizes, strict=True))
    return height + -height % grid, width + -width % grid


def _graph_capacity(most_targets: int) -> int:
    power_of_two = 1 << (most_targets - 1).bit_length()
    return max(_SMALLEST_GRAPH_CAPACITY, power_of_two)

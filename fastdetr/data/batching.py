"""Batches of similar sizes, so that little of each is padding."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fastdetr.data.images import Size
from fastdetr.structures.batch import Batch
from fastdetr.structures.nested import stack_padded
from fastdetr.structures.targets import Targets

# A CUDA graph serves one capacity, and a spare column costs next to nothing.
_SMALLEST_GRAPH_CAPACITY = 128


def bucket_grid(image_size: int) -> int:
    """Padded sizes are multiples of this when CUDA graphs run: 96 pixels at the usual 800."""
    return 32 * max(1, round(image_size / 267))


def by_size(sizes: Sequence[Size], grid: int) -> np.ndarray:
    """An order in which neighbours are alike. Within a bucket, the given order stays."""
    heights, widths = np.array(sizes, np.int64).reshape(-1, 2).T
    short, long = (-(-side // grid) for side in (np.minimum(heights, widths), np.maximum(heights, widths)))
    upright = heights > widths
    # Each key runs back and forth, so that a batch that spans two buckets has similar ones.
    return np.lexsort((np.where(short % 2, long, -long), np.where(upright, -short, short), upright))


def collate(
    images: Sequence[Tensor],
    extras: Sequence[Mapping[str, Tensor]],
    original_sizes: list[Size],
    indices: list[int],
    grid: int | None,
) -> Batch:
    """`extras` hold each image's target, if any, and its masks or proposals. `grid` is for CUDA graphs."""
    sizes = [(image.shape[1], image.shape[2]) for image in images]
    batch = Batch(stack_padded(images, grid or 1), torch.tensor(sizes), None, sizes, original_sizes, indices=indices)
    batch.extras = {name: [own[name] for own in extras] for name in ("masks", "proposals") if name in extras[0]}
    if "labels" in extras[0]:
        batch.counts = [len(own["labels"]) for own in extras]
        capacity = max(_SMALLEST_GRAPH_CAPACITY, 1 << (max(batch.counts) - 1).bit_length()) if grid else None
        batch.targets = Targets.from_list(extras, capacity)
    return batch

"""Sample inputs of deformable attention."""

from collections.abc import Iterator
from functools import partial

import torch

from fastdetr.ops.machinery.samples import Draw, Sample
from fastdetr.ops.machinery.validation import KERNEL_DTYPES
from fastdetr.reference.deformable_attention import Inputs


def _sample(
    draw: Draw,
    *,
    dtype: torch.dtype,
    reference_size: int,
    counts: tuple[int, ...] = (2, 3),
    heads: int = 2,
    head_dim: int = 32,
    side: int = 6,
    queries: int = 21,
    discrete: bool = False,
    repeatable: bool = False,
) -> Inputs:
    """With dtypes as autocast gives them, and some points off the map."""
    heights = [max(1, draw.length(side) >> level) for level in range(len(counts))]
    widths = [height + 3 for height in heights]
    pixels = sum(height * width for height, width in zip(heights, widths, strict=True))
    shape = 2, draw.length(queries), heads, sum(counts)
    if reference_size == 0:
        locations = draw.uniform(*shape, 2, low=-0.2, high=1.2)
        weights = draw.uniform(*shape)
        references = None
    else:
        locations = draw.uniform(*shape, 2, low=-3, high=3, dtype=dtype)
        weights = draw.normal(*shape, dtype=dtype)
        references = draw.uniform(*shape[:2], len(counts) if reference_size == 2 else 1, reference_size)
    return Inputs(
        value=draw.normal(2, pixels, heads, head_dim, dtype=dtype),
        locations=locations,
        weights=weights,
        references=references,
        point_scales=draw.uniform(sum(counts)) if discrete else None,
        heights=heights,
        widths=widths,
        points_per_level=list(counts),
        offset_scale=0.5,
        discrete=discrete,
        repeatable=repeatable,
    )


def samples() -> Iterator[Sample]:
    """Yields a small one for each form of the kernels, and those of real models."""
    for dtype in KERNEL_DTYPES:
        make = partial(_sample, dtype=dtype)
        yield Sample("offsets from points", partial(make, reference_size=2), dtype)
        yield Sample("offsets from boxes, 12 channels", partial(make, reference_size=4, head_dim=12), dtype)
        yield Sample("discrete", partial(make, reference_size=4, discrete=True), dtype, rare=True)
        yield Sample("repeatable", partial(make, reference_size=0, repeatable=True), dtype, rare=True)
    yield Sample("locations", partial(_sample, dtype=torch.float32, reference_size=0))
    make = partial(_sample, dtype=torch.bfloat16, heads=8, side=100)
    encoder = partial(make, reference_size=2, counts=(4, 4, 4, 4), queries=13800)
    yield Sample("Deformable DETR's encoder", encoder, torch.bfloat16, large=True)
    in_fp32 = partial(encoder, dtype=torch.float32, reference_size=0, counts=(4, 4, 4))
    yield Sample("Mask2Former's encoder", in_fp32, torch.float32, large=True)
    decoder = partial(make, reference_size=4, counts=(2,), heads=16, head_dim=16, side=36, queries=3900)
    yield Sample("RF-DETR's decoder", decoder, torch.bfloat16, large=True)

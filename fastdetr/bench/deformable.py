"""Workloads for deformable attention, forward and backward, at real models' sizes and against `grid_sample`."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdetr import ops
from fastdetr.bench.inputs import Inputs
from fastdetr.bench.workload import OURS, Case, Provider, Workload


class Size(NamedTuple):
    shapes: list[tuple[int, int]]
    points_per_level: list[int]
    queries: int | None  # None in an encoder, where each pixel is a query
    heads: int = 8
    head_dim: int = 32


_800X1333 = [(100, 167), (50, 84), (25, 42), (13, 21)]
_640X640 = [(80, 80), (40, 40), (20, 20)]
SIZES = {
    "encoder Deformable DETR": Size(_800X1333, [4] * 4, None),
    "encoder Mask2Former": Size([(32, 32), (64, 64), (128, 128)], [4] * 3, None),
    "decoder Deformable DETR": Size(_800X1333, [4] * 4, 300),
    "decoder DINO": Size(_800X1333, [4] * 4, 1100),
    "decoder RT-DETR": Size(_640X640, [4] * 3, 500),
    "decoder D-FINE": Size(_640X640, [3, 6, 3], 500),
    "decoder DEIMv2 head size 28": Size(_640X640, [3, 6, 3], 500, head_dim=28),
    "decoder RF-DETR": Size([(36, 36)], [2], 3900, heads=16, head_dim=16),
}


def with_grid_sample(value: Tensor, locations: Tensor, weights: Tensor, size: Size) -> Tensor:
    """The op as models write it without a kernel: all samples are stored, then weighted and summed."""
    maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([height * width for height, width in size.shapes], dim=2)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).split(size.points_per_level, dim=2)
    samples = [
        F.grid_sample(level.unflatten(2, shape).to(grid.dtype), grid, align_corners=False)
        for level, shape, grid in zip(maps, size.shapes, grids, strict=True)
    ]
    output = (torch.cat(samples, dim=3) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(3)
    return output.view(len(value), -1, locations.shape[1]).transpose(1, 2).contiguous().to(value.dtype)


def _locations(size: Size, batch: int) -> Tensor:
    """An encoder's points lie a few pixels from their query, and a decoder's within a random box."""
    points = sum(size.points_per_level)
    sides = torch.tensor(size.shapes).flip(1).repeat_interleave(torch.tensor(size.points_per_level), dim=0)
    if size.queries is None:
        grids = [torch.cartesian_prod(*((torch.arange(side) + 0.5) / side for side in shape)) for shape in size.shapes]
        centres = torch.cat(grids).flip(1)[None, :, None, None]
        locations = centres + 3 * torch.randn(batch, centres.shape[1], size.heads, points, 2) / sides
    else:
        centres, box_sizes = torch.rand(2, batch, size.queries, 1, 1, 2)
        locations = centres + 0.5 * box_sizes * (torch.rand(batch, size.queries, size.heads, points, 2) - 0.5)
    # At a pixel's centre the gradient jumps, so two right answers could differ there.
    pixels = locations * sides - 0.5
    return (pixels.floor() + pixels.remainder(1).clamp(0.01, 0.99) + 0.5) / sides


def _case(size: Size, batch: int, device: torch.device) -> Case:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    pixels = sum(height * width for height, width in size.shapes)
    locations = _locations(size, batch).to(device)
    value = torch.randn(batch, pixels, size.heads, size.head_dim, device=device, dtype=dtype)
    weights = torch.randn_like(locations[..., 0]).softmax(-1)
    leaves = [tensor.requires_grad_() for tensor in (value, locations, weights)]
    grad = value.new_empty(batch, locations.shape[1], size.heads * size.head_dim).normal_()

    def step(attend: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        output = attend()
        return output, *torch.autograd.grad(output, leaves, grad)

    def attend() -> Tensor:
        return ops.deformable_attention(value, size.shapes, locations, weights, points_per_level=size.points_per_level)

    ours = functools.partial(step, attend)
    baseline = functools.partial(step, lambda: with_grid_sample(value, locations, weights, size))

    def check() -> None:
        share = 1e-4 if dtype == torch.float32 else 3e-2
        for mine, theirs in zip(ours(), baseline(), strict=True):
            torch.testing.assert_close(mine, theirs, rtol=0, atol=share * theirs.abs().max().item())

    providers: dict[str, Provider] = {OURS: lambda: ours, "torch grid_sample": lambda: baseline}
    return Case(providers, check, {"size": size, "leaves": leaves, "grad": grad, "expected": attend})


def workloads(inputs: Inputs) -> Iterator[Workload]:
    """Each size at batch 2, and on a GPU at batch 8 as well."""
    for name, size in SIZES.items():
        for batch in (2, 8):
            yield Workload(
                "deformable_attention",
                f"{name} batch {batch}",
                functools.partial(_case, size, batch),
                ("deformable_attention",),
                quick=batch == 2 and name == "decoder D-FINE",
                gpu_only=batch > 2,
            )

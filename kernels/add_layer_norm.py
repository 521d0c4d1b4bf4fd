"""LayerNorm(residual + dropout(branch)) in one pass each way. The backward pass recomputes the sum."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dropout import tile_keep_mask
from .tiling import multiprocessors

_ENTRIES_PER_TILE = 1024


@triton.jit
def _normalised(
    Branch: tl.tensor, Residual: tl.tensor, dropout_keys: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor,
    eps: tl.tensor, rows: tl.tensor, block: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile's offsets and mask, its normalised sum, 1 / its deviation, and its dropout factor."""
    row, column = block * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    offsets = row[:, None].to(tl.int64) * SIZE + column[None, :]
    inside = (row < rows)[:, None] & (column < SIZE)[None, :]
    factor = 1.0
    if dropout_keys is not None:
        factor = tl.where(tile_keep_mask(dropout_keys, row, column, rows, SIZE, threshold), keep_scale, 0.0)
    total = tl.load(Residual + offsets, inside, 0.0).to(tl.float32)
    total += tl.load(Branch + offsets, inside, 0.0).to(tl.float32) * factor
    centred = tl.where(inside, total - tl.sum(total, 1, keep_dims=True) / SIZE, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / SIZE + eps)
    return offsets, inside, centred * inverse_deviation, inverse_deviation, factor


@triton.jit(do_not_specialize=["threshold", "rows"])
def add_layer_norm_forward(
    Branch: tl.tensor, Residual: tl.tensor, Weight: tl.tensor, dropout_keys: tl.tensor,
    threshold: tl.tensor, keep_scale: tl.tensor, eps: tl.tensor, rows: tl.tensor, Bias: tl.tensor, Out: tl.tensor,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    offsets, inside, normalised, _inverse_deviation, _factor = _normalised(
        Branch, Residual, dropout_keys, threshold, keep_scale, eps, rows, tl.program_id(0), SIZE, WIDTH, ROWS
    )
    column = tl.arange(0, WIDTH)[None, :]
    weight, bias = tl.load(Weight + column, column < SIZE), tl.load(Bias + column, column < SIZE)
    tl.store(Out + offsets, normalised * weight.to(tl.float32) + bias.to(tl.float32), inside)


@triton.jit(do_not_specialize=["threshold", "rows"])
def add_layer_norm_backward(
    Branch: tl.tensor, Residual: tl.tensor, Weight: tl.tensor, dropout_keys: tl.tensor,
    threshold: tl.tensor, keep_scale: tl.tensor, eps: tl.tensor, rows: tl.tensor,
    GradOut: tl.tensor, GradBranch: tl.tensor, GradResidual: tl.tensor, Parts: tl.tensor,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes every n-th tile, and writes its share of the weight and bias gradients."""
    column = tl.arange(0, WIDTH)
    weight = tl.load(Weight + column, column < SIZE, 0.0).to(tl.float32)[None, :]
    grad_weight, grad_bias = tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        offsets, inside, normalised, inverse_deviation, factor = _normalised(
            Branch, Residual, dropout_keys, threshold, keep_scale, eps, rows, block, SIZE, WIDTH, ROWS
        )
        grad = tl.load(GradOut + offsets, inside, 0.0).to(tl.float32)
        grad_weight += grad * normalised
        grad_bias += grad
        grad *= weight
        shared = tl.sum(grad, 1, keep_dims=True) + normalised * tl.sum(grad * normalised, 1, keep_dims=True)
        grad = (grad - shared / SIZE) * inverse_deviation
        tl.store(GradResidual + offsets, grad, inside)
        tl.store(GradBranch + offsets, grad * factor, inside)
    Parts += tl.program_id(0) * 2 * SIZE + column
    tl.store(Parts, tl.sum(grad_weight, 0), column < SIZE)
    tl.store(Parts + SIZE, tl.sum(grad_bias, 0), column < SIZE)


class Call:
    def __init__(self, branch: Tensor, residual: Tensor, weight: Tensor, dropout: tuple[Any, ...], eps: float) -> None:
        self.branch, self.residual, self.size = branch, residual, len(weight)
        rows, width = branch.numel() // self.size, 1 << (self.size - 1).bit_length()
        self.arguments = (branch.contiguous(), residual.contiguous(), weight.contiguous(), *dropout, eps, rows)
        self.options = {"SIZE": self.size, "WIDTH": width, "ROWS": max(1, _ENTRIES_PER_TILE // width)}
        self.tiles = -(-rows // self.options["ROWS"])

    def forward(self, bias: Tensor, out: Tensor) -> None:
        with torch.cuda.device_of(out):
            add_layer_norm_forward[(self.tiles,)](*self.arguments, bias.contiguous(), out, **self.options)

    def backward(self, grad_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of branch and residual, and of weight and bias as one fp32 [2, N]."""
        programs = min(self.tiles, 4 * multiprocessors(grad_out.device))
        grad_branch, grad_residual = (like.new_empty(like.shape) for like in (self.branch, self.residual))
        parts = grad_out.new_empty(programs, 2, self.size, dtype=torch.float32)
        with torch.cuda.device_of(grad_out):
            add_layer_norm_backward[(programs,)](
                *self.arguments, grad_out.contiguous(), grad_branch, grad_residual, parts, **self.options
            )
        return grad_branch, grad_residual, parts.sum(0)

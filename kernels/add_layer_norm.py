"""LayerNorm(residual + dropout(branch)) in one pass each way. The backward pass recomputes the sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdetr.reference.add_layer_norm import Inputs

from .dropout import dropout_arguments, tile_keep_mask
from .launching import ceil_div, contiguous, next_power_of_two
from .sum_parts import sum_parts
from .tiling import multiprocessors

_ENTRIES_PER_TILE = 1024


@triton.jit
def _normalised(
    Branch: tl.tensor, Residual: tl.tensor, dropout_keys: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor,
    eps: tl.tensor, rows: tl.tensor, block: tl.tensor,
    FEATURES: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile's offsets and mask, its normalised sum, 1 / its deviation, and its dropout factor."""
    row, column = block * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    offsets = row[:, None].to(tl.int64) * FEATURES + column[None, :]
    inside = (row < rows)[:, None] & (column < FEATURES)[None, :]
    factor = 1.0
    if dropout_keys is not None:
        factor = tl.where(tile_keep_mask(dropout_keys, row, column, rows, FEATURES, threshold), keep_scale, 0.0)
    total = tl.load(Residual + offsets, inside, 0.0).to(tl.float32)
    total += tl.load(Branch + offsets, inside, 0.0).to(tl.float32) * factor
    centred = tl.where(inside, total - tl.sum(total, 1, keep_dims=True) / FEATURES, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / FEATURES + eps)
    return offsets, inside, centred * inverse_deviation, inverse_deviation, factor


@triton.jit(do_not_specialize=["threshold", "rows"])
def add_layer_norm_forward(
    Branch: tl.tensor, Residual: tl.tensor, Weight: tl.tensor, dropout_keys: tl.tensor,
    threshold: tl.tensor, keep_scale: tl.tensor, eps: tl.tensor, rows: tl.tensor, Bias: tl.tensor, Out: tl.tensor,
    FEATURES: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    offsets, inside, normalised, _inverse_deviation, _factor = _normalised(
        Branch, Residual, dropout_keys, threshold, keep_scale, eps, rows, tl.program_id(0), FEATURES, BLOCK_N, BLOCK_M
    )
    column = tl.arange(0, BLOCK_N)[None, :]
    weight, bias = tl.load(Weight + column, column < FEATURES), tl.load(Bias + column, column < FEATURES)
    tl.store(Out + offsets, normalised * weight.to(tl.float32) + bias.to(tl.float32), inside)


@triton.jit(do_not_specialize=["threshold", "rows"])
def add_layer_norm_backward(
    Branch: tl.tensor, Residual: tl.tensor, Weight: tl.tensor, dropout_keys: tl.tensor,
    threshold: tl.tensor, keep_scale: tl.tensor, eps: tl.tensor, rows: tl.tensor,
    GradOut: tl.tensor, GradBranch: tl.tensor, GradResidual: tl.tensor, Parts: tl.tensor,
    FEATURES: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes every n-th tile, and writes its share of the weight and bias gradients."""
    column = tl.arange(0, BLOCK_N)
    weight = tl.load(Weight + column, column < FEATURES, 0.0).to(tl.float32)[None, :]
    grad_weight, grad_bias = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(rows, BLOCK_M), tl.num_programs(0)):
        offsets, inside, normalised, inverse_deviation, factor = _normalised(
            Branch, Residual, dropout_keys, threshold, keep_scale, eps, rows, block, FEATURES, BLOCK_N, BLOCK_M
        )
        grad = tl.load(GradOut + offsets, inside, 0.0).to(tl.float32)
        grad_weight += grad * normalised
        grad_bias += grad
        grad *= weight
        shared = tl.sum(grad, 1, keep_dims=True) + normalised * tl.sum(grad * normalised, 1, keep_dims=True)
        grad = (grad - shared / FEATURES) * inverse_deviation
        tl.store(GradResidual + offsets, grad, inside)
        tl.store(GradBranch + offsets, grad * factor, inside)
    Parts += tl.program_id(0) * FEATURES + column
    tl.store(Parts, tl.sum(grad_weight, 0), column < FEATURES)
    tl.store(Parts + tl.num_programs(0) * FEATURES, tl.sum(grad_bias, 0), column < FEATURES)


def _plan(inputs: Inputs) -> tuple[int, tuple[object, ...], dict[str, int]]:
    """The number of tiles, and the arguments and options that both kernels start with."""
    features = inputs.weight.shape[0]
    rows = inputs.branch.numel() // features
    block_n = next_power_of_two(features)
    block_m = max(1, _ENTRIES_PER_TILE // block_n)
    tensors = contiguous(inputs.branch, inputs.residual, inputs.weight)
    arguments = (*tensors, *dropout_arguments(inputs.dropout_keys, inputs.dropout_p), inputs.eps, rows)
    return ceil_div(rows, block_m), arguments, {"FEATURES": features, "BLOCK_N": block_n, "BLOCK_M": block_m}


def forward(inputs: Inputs, out: Tensor) -> None:
    """Fills the result."""
    tiles, arguments, options = _plan(inputs)
    add_layer_norm_forward[(tiles,)](*arguments, inputs.bias.contiguous(), out, **options)


def backward(
    inputs: Inputs, grad_out: Tensor, grad_branch: Tensor, grad_residual: Tensor, grad_weight: Tensor, grad_bias: Tensor
) -> None:
    """Fills the four gradients."""
    tiles, arguments, options = _plan(inputs)
    programs = min(tiles, 4 * multiprocessors(grad_out.device))
    parts = grad_out.new_empty(2, programs, options["FEATURES"], dtype=torch.float32)
    add_layer_norm_backward[(programs,)](
        *arguments, grad_out.contiguous(), grad_branch, grad_residual, parts, **options
    )
    sum_parts(parts, grad_weight, grad_bias)

"""Scales, casts and lays out all of a network's convolution weights in one launch.

Their addresses are arguments and not a table in memory, so a CUDA graph needs no copy from the host.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdetr.reference.fold_weights import Inputs

from .launching import ceil_div

_ROWS, _COLUMNS = 8, 128
_MOST_WEIGHTS = 64  # a launch's arguments must fit in 4 KB


@triton.jit
def fold_weights_kernel(
    weights: tl.tuple, Scale: tl.tensor, Out: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """One program takes ROWS output channels of one weight. Each is an [outer, inner] matrix, which it transposes.

    `weights` has a tuple for each: its first program, its tensor, where it starts in Scale and in Out, and its sizes.
    """
    first_program, Weight, first_row, first_entry, rows, outer, inner = weights[0]
    for index in tl.static_range(1, len(weights)):
        later = weights[index]
        is_reached = tl.program_id(0) >= later[0]
        first_program = tl.where(is_reached, later[0], first_program)
        Weight = tl.where(is_reached, later[1], Weight)
        first_row = tl.where(is_reached, later[2], first_row)
        first_entry = tl.where(is_reached, later[3], first_entry)
        rows = tl.where(is_reached, later[4], rows)
        outer = tl.where(is_reached, later[5], outer)
        inner = tl.where(is_reached, later[6], inner)

    row = (tl.program_id(0) - first_program) * ROWS + tl.arange(0, ROWS)[:, None]
    scale = tl.load(Scale + first_row + row, row < rows, 0.0).to(tl.float32)
    columns = outer * inner
    for first in range(0, columns, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < columns)
        source = column % outer * inner + column // outer
        values = tl.load(Weight + row * columns + source, inside, 0.0).to(tl.float32)
        tl.store(Out + first_entry + row * columns + column, values * scale, inside)


def _as_matrices(weight: Tensor, to_channels_last: bool) -> tuple[Tensor, int, int]:
    """The weight in dense memory, and the sides of the matrix whose transpose is an output channel's new order."""
    _, channels, height, width = weight.shape
    taps = height * width
    if weight.is_contiguous(memory_format=torch.channels_last):
        return (weight, taps * channels, 1) if to_channels_last else (weight, taps, channels)
    weight = weight.contiguous()
    return (weight, channels, taps) if to_channels_last else (weight, channels * taps, 1)


def forward(inputs: Inputs, out: Tensor) -> None:
    """Fills the flat result."""
    scale = inputs.scale.contiguous()
    first_row = first_entry = 0
    for first in range(0, len(inputs.weights), _MOST_WEIGHTS):
        programs = 0
        weights = []
        for weight in inputs.weights[first : first + _MOST_WEIGHTS]:
            rows = weight.shape[0]
            dense, outer, inner = _as_matrices(weight, inputs.channels_last)
            weights.append((programs, dense, first_row, first_entry, rows, outer, inner))
            programs += ceil_div(rows, _ROWS)
            first_row += rows
            first_entry += weight.numel()
        fold_weights_kernel[(programs,)](tuple(weights), scale, out, ROWS=_ROWS, COLUMNS=_COLUMNS)

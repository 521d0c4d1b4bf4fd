"""The dropout mask that kernels and references share.

Each row and each column of the dropped matrix gets one random 32-bit key from torch's generator, which stands for
the odd number 2 key + 1. An entry is kept when the product of its two numbers, modulo 2^32, is above a threshold.
Multiplying by an odd number is a bijection, so every row and every column is exactly independent
Bernoulli noise. A kernel pays one multiplication per entry, in any tiling and in either pass.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_INT32 = torch.iinfo(torch.int32)
_KEYS_IN_16_BYTES = 4


class _Supply(threading.local):
    keys: Tensor | None = None


_supply = _Supply()


def draw_keys(*shape: int, device: torch.device) -> Tensor:
    """Returns new int32 keys: from those `supplied` while they last, or else from the device's default generator."""
    supply = None if torch.compiler.is_compiling() else _supply.keys
    if supply is None or supply.device != device or len(supply) < keys_taken(*shape):
        return torch.randint(_INT32.min, _INT32.max, shape, dtype=torch.int32, device=device)
    _supply.keys = supply[keys_taken(*shape) :]
    return supply[: math.prod(shape)].view(shape)


def keys_taken(*shape: int) -> int:
    """How much of a supply one `draw_keys` uses up. The next keys stay aligned, for the kernels' wide loads."""
    return math.ceil(math.prod(shape) / _KEYS_IN_16_BYTES) * _KEYS_IN_16_BYTES


@contextmanager
def supplied(keys: Tensor) -> Iterator[None]:
    """Within the block, this thread's `draw_keys` hands out these keys in turn, and so launches nothing.

    Code that will be recomputed, as by activation checkpointing, must hold the whole block or none of it.
    """
    previous, _supply.keys = _supply.keys, keys
    try:
        yield
    finally:
        _supply.keys = previous


def keep_threshold(dropout_p: float) -> int:
    """The lowest product, as an int32, whose entry is kept."""
    return min(round(dropout_p * 2**32) + _INT32.min, _INT32.max)


def keep_scale(dropout_p: float) -> float:
    """The factor for the kept entries that preserves the mean."""
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


def keep_mask(row_keys: Tensor, column_keys: Tensor, dropout_p: float) -> Tensor:
    """Returns boolean [..., rows, columns] from keys [..., rows] and [..., columns]."""
    products = (2 * row_keys + 1)[..., None] * (2 * column_keys + 1)[..., None, :]
    return products >= keep_threshold(dropout_p)


def count_matrix_keys(values: Tensor) -> int:
    """The keys for `values` [..., N] as a matrix of N columns. Those of the columns are stored first."""
    return values.shape[-1] + math.prod(values.shape[:-1])


def draw_matrix_keys(values: Tensor, dropout_p: float) -> Tensor | None:
    """Draws the keys that `dropout` needs for `values`, or returns None if nothing is dropped."""
    if dropout_p == 0:
        return None
    return draw_keys(count_matrix_keys(values), device=values.device)


def dropout(values: Tensor, matrix_keys: Tensor | None, dropout_p: float) -> Tensor:
    """Zeroes the entries of `values` [..., N] that the keys drop, and scales the others up."""
    if matrix_keys is None:
        return values
    columns = values.shape[-1]
    keep = keep_mask(matrix_keys[columns:], matrix_keys[:columns], dropout_p)
    kept = values * keep.view(values.shape)
    return kept.mul_(keep_scale(dropout_p))

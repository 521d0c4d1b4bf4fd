"""The dropout mask that kernels and references share.

Each row and each column of the dropped matrix gets one random odd 32-bit key from torch's
generator, and an entry is kept when the product of its two keys, modulo 2^32, is above a threshold.
Multiplying by an odd number is a bijection, so every row and every column is exactly independent
Bernoulli noise. A kernel pays one multiplication per entry, in any tiling and in either pass.
"""

import torch
from torch import Tensor

_INT32 = torch.iinfo(torch.int32)


def draw_keys(*shape: int, device: torch.device) -> Tensor:
    return torch.randint(_INT32.min, _INT32.max, shape, dtype=torch.int32, device=device)


def keep_threshold(dropout_p: float) -> int:
    return min(round(dropout_p * 2**32) + _INT32.min, _INT32.max)


def keep_scale(dropout_p: float) -> float:
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


def keep_mask(row_keys: Tensor, column_keys: Tensor, dropout_p: float) -> Tensor:
    """Boolean [..., rows, columns] from keys [..., rows] and [..., columns]."""
    return (row_keys | 1)[..., None] * (column_keys | 1)[..., None, :] >= keep_threshold(dropout_p)


def draw_matrix_keys(values: Tensor, dropout_p: float) -> Tensor | None:
    """For `values` seen as a matrix whose columns are its last dimension: column keys, then row keys."""
    columns = values.shape[-1]
    return draw_keys(columns + values.numel() // columns, device=values.device) if dropout_p > 0 else None


def dropout(values: Tensor, matrix_keys: Tensor | None, dropout_p: float) -> Tensor:
    if matrix_keys is None:
        return values
    columns = values.shape[-1]
    keep = keep_mask(matrix_keys[columns:], matrix_keys[:columns], dropout_p)
    return (values * keep.view(values.shape)).mul_(keep_scale(dropout_p))


def kernel_arguments(keys: Tensor | None, dropout_p: float) -> tuple[Tensor | None, int, float]:
    return keys, keep_threshold(dropout_p), keep_scale(dropout_p)

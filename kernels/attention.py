"""Launches the attention kernels. Their `attn_mask` comes as bits: see attention_mask.py."""

from typing import Any

import torch
from torch import Tensor

from fastdetr.reference.attention import Inputs

from .attention_backward import attention_grad_keys, attention_grad_queries
from .attention_forward import attention_forward, attention_merge
from .dropout import dropout_arguments
from .launching import ceil_div, contiguous, next_power_of_two
from .tiling import multiprocessors, tiling

_MIN_KEYS_PER_SPLIT = 256
_MERGE_BLOCK = 32


def forward(inputs: Inputs, out: Tensor, lse: Tensor) -> None:
    """Fills the result, and each query's log-sum-exp for the backward pass."""
    options = _options("attention_forward", inputs)
    programs, splits = _query_grid(inputs, lse, options)
    parts = out if splits == 1 else _empty_parts(inputs.q, splits)
    part_lse = lse if splits == 1 else lse.new_empty(splits, *lse.shape)
    attention_forward[programs, splits](*_shared_arguments(inputs), *_strided(parts), part_lse, splits, **options)
    if splits > 1:
        _merge(parts, part_lse, out, lse)


def backward(
    inputs: Inputs, out: Tensor, lse: Tensor, grad_out: Tensor, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor
) -> None:
    """Fills the three gradients."""
    delta = torch.empty_like(lse)
    arguments = (*_shared_arguments(inputs), *_strided(_with_dense_rows(grad_out)), lse, delta)

    options = _options("attention_grad_queries", inputs)
    programs, splits = _query_grid(inputs, lse, options)
    parts = grad_q if splits == 1 else _empty_parts(inputs.q, splits)
    attention_grad_queries[programs, splits](*arguments, *_strided(out), *_strided(parts), splits, **options)
    if splits > 1:
        _merge(parts, None, grad_q, lse)

    options = _options("attention_grad_keys", inputs)
    images, heads, keys, _ = inputs.k.shape
    programs = images * heads * ceil_div(keys, options["BLOCK_K"])
    attention_grad_keys[(programs,)](*arguments, *_strided(grad_k), *_strided(grad_v), **options)


def _with_dense_rows(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if its rows have gaps or if its head size is a multiple of 8 and a stride is not."""
    image, head, row, column = tensor.stride()
    is_misaligned = (image | head | row) % 8 != 0 and tensor.shape[3] % 8 == 0
    if column != 1 or is_misaligned:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def _strided(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    return tensor, tensor.stride()[:3]


def _shared_arguments(inputs: Inputs) -> tuple[object, ...]:
    """The arguments that the three main kernels start with."""
    q, k, v = _with_dense_rows(inputs.q), _with_dense_rows(inputs.k), _with_dense_rows(inputs.v)
    images, heads, queries, _ = q.shape
    keys = k.shape[2]
    pair_bits = inputs.attn_mask
    pair_strides = None if pair_bits is None else pair_bits.expand(images, heads, -1, -1).stride()[:2]
    return (
        *(q, k, v, q.stride()[:3], k.stride()[:3], v.stride()[:3]),
        *contiguous(inputs.key_padding_mask, inputs.query_padding_mask),
        *(pair_bits, pair_strides),
        *dropout_arguments(inputs.dropout_keys, inputs.dropout_p),
        *(inputs.scale, heads, queries, keys),
    )


def _head_options(heads: Tensor) -> dict[str, int]:
    head_dim = heads.shape[3]
    return {"HEAD_DIM": head_dim, "BLOCK_D": max(16, next_power_of_two(head_dim))}


def _options(kernel: str, inputs: Inputs) -> dict[str, Any]:
    head = _head_options(inputs.q)
    precision = "tf32" if inputs.allow_tf32 else "ieee"
    numbers = "half" if inputs.q.element_size() == 2 else precision
    tiles = tiling(f"{kernel} {numbers} {max(head['BLOCK_D'], 32)}", inputs.q.device)
    return {**tiles, **head, "PRECISION": precision}


def _query_grid(inputs: Inputs, lse: Tensor, options: dict[str, Any]) -> tuple[int, int]:
    """With few queries, the keys are split as well, so that every multiprocessor has work."""
    programs = lse.numel() // options["BLOCK_Q"]
    wanted_splits = 2 * multiprocessors(lse.device) // max(programs, 1)
    return programs, max(1, min(wanted_splits, inputs.k.shape[2] // _MIN_KEYS_PER_SPLIT))


def _empty_parts(q: Tensor, splits: int) -> Tensor:
    return q.new_empty(splits * q.shape[0], *q.shape[1:], dtype=torch.float32)


def _merge(parts: Tensor, part_lse: Tensor | None, out: Tensor, lse: Tensor) -> None:
    images, heads, queries, _ = out.shape
    sizes = heads, queries, len(parts) // images
    attention_merge[(lse.numel() // _MERGE_BLOCK,)](
        *_strided(parts), part_lse, *_strided(out), lse, *sizes, **_head_options(out), BLOCK_Q=_MERGE_BLOCK
    )

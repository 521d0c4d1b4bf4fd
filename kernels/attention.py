"""Launches the attention kernels."""

from typing import Any

import torch
from torch import Tensor

from .attention_backward import attention_grad_keys, attention_grad_queries
from .attention_forward import attention_forward, attention_merge
from .tiling import multiprocessors, tiling

_MIN_KEYS_PER_SPLIT = 256
_MERGE_BLOCK = 32


def _rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def _strided(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    return tensor, tensor.stride()[:3]


class Call:
    """The arguments of one attention call, which all its kernels start with."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        masks: tuple[Tensor | None, ...],
        dropout: tuple[Tensor | None, int, float],
        scale: float,
        tf32: bool,
    ) -> None:
        key_mask, query_mask, pair_mask = masks
        q, k, v = _rows(q), _rows(k), _rows(v)
        self.q, self.keys, self.has_pair_mask = q, k.shape[2], pair_mask is not None
        self.images, self.heads, self.queries, size = q.shape
        pair_strides: tuple[int, ...] = (0, 0, 0)
        if pair_mask is not None:
            pair_mask = _rows(pair_mask).expand(*q.shape[:3], self.keys)
            pair_strides = pair_mask.stride()[:3]
        self.arguments = (
            *(q, k, v, q.stride()[:3], k.stride()[:3], v.stride()[:3]),
            *(None if mask is None else mask.contiguous() for mask in (key_mask, query_mask)),
            *(pair_mask, *pair_strides, *dropout, scale),
            *(self.heads, self.queries, self.keys),
        )
        self.shape = {"SIZE": size, "WIDTH": max(16, 1 << (size - 1).bit_length())}
        self.precision = "tf32" if tf32 and q.dtype == torch.float32 else "ieee"

    def forward(self, out: Tensor, lse: Tensor) -> None:
        options = self._options(attention_forward)
        grid = self._query_grid(lse, options)
        splits = grid[1]
        parts = out if splits == 1 else self._parts(splits)
        part_lse = lse if splits == 1 else lse.new_empty(splits, *lse.shape)
        with torch.cuda.device_of(out):
            attention_forward[grid](*self.arguments, *_strided(parts), part_lse, splits, **options)
            if splits > 1:
                self._merge(parts, part_lse, out, lse)

    def backward(
        self, grad_out: Tensor, out: Tensor, lse: Tensor, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor
    ) -> None:
        arguments = (*self.arguments, *_strided(_rows(grad_out)), lse, torch.empty_like(lse))
        options = self._options(attention_grad_queries)
        grid = self._query_grid(lse, options)
        splits = grid[1]
        parts = grad_q if splits == 1 else self._parts(splits)
        with torch.cuda.device_of(out):
            attention_grad_queries[grid](*arguments, *_strided(out), *_strided(parts), splits, **options)
            if splits > 1:
                self._merge(parts, None, grad_q, lse)
            options = self._options(attention_grad_keys)
            programs = self.images * self.heads * -(-self.keys // options["BLOCK_K"])
            attention_grad_keys[(programs,)](*arguments, *_strided(grad_k), *_strided(grad_v), **options)

    def _options(self, kernel: Any) -> dict[str, Any]:
        numbers = "half" if self.q.element_size() == 2 else self.precision
        name = f"{kernel.fn.__name__} {numbers} {max(self.shape['WIDTH'], 32)}"
        options: dict[str, Any] = {**tiling(name, self.q.device), **self.shape, "PRECISION": self.precision}
        if self.has_pair_mask:  # its tile needs registers too
            inner = "BLOCK_Q" if kernel is attention_grad_keys else "BLOCK_K"
            options[inner] = max(16, options[inner] // 2)
        return options

    def _query_grid(self, lse: Tensor, options: dict[str, Any]) -> tuple[int, int]:
        """With few queries, the keys are split as well, so that every multiprocessor has work."""
        programs = lse.numel() // options["BLOCK_Q"]
        wanted = 2 * multiprocessors(self.q.device) // max(programs, 1)
        return programs, max(1, min(wanted, self.keys // _MIN_KEYS_PER_SPLIT))

    def _parts(self, splits: int) -> Tensor:
        return self.q.new_empty(splits * self.images, *self.q.shape[1:], dtype=torch.float32)

    def _merge(self, parts: Tensor, part_lse: Tensor | None, out: Tensor, lse: Tensor) -> None:
        sizes = self.heads, self.queries, len(parts) // self.images
        attention_merge[(lse.numel() // _MERGE_BLOCK,)](
            *_strided(parts), part_lse, *_strided(out), lse, *sizes, **self.shape, BLOCK_Q=_MERGE_BLOCK
        )

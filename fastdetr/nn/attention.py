from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastdetr import ops
from fastdetr.cpu.linear import linear
from fastdetr.nn.stock import has_hooks
from fastdetr.reference.attention import attention_weights, hidden_pairs


class LazyWeights(tuple):
    """(output, weights), where the weights are computed only if they are read.

    Most callers of nn.MultiheadAttention leave `need_weights` on and then take element 0.
    """

    compute: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(0) if index == 0 else tuple(iter(self))[index]

    def __iter__(self) -> Iterator[Tensor]:
        yield self[0]
        yield self.compute()


class MultiheadAttention(nn.MultiheadAttention):
    """nn.MultiheadAttention on ops.attention. PyTorch's own code takes what that cannot, and any
    call whose weights a hook may read."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        additive = any([mask is not None and mask.dtype != torch.bool for mask in (key_padding_mask, attn_mask)])
        if additive or is_causal or query.dim() != 3 or not self.is_plain() or (need_weights and has_hooks(self)):
            return super().forward(
                query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            )
        if attn_mask is not None and attn_mask.dim() == 3:
            attn_mask = attn_mask.unflatten(0, (-1, self.num_heads))
        q, k, v = self.project(query, key, value)
        out = self.attend(q, k, v, key_padding_mask=key_padding_mask, attn_mask=attn_mask)
        if not need_weights:
            return out, None

        def weights() -> Tensor:
            per_head = self.weights(q, k, hidden_pairs(key_padding_mask, attn_mask))
            return per_head.mean(1) if average_attn_weights else per_head

        if torch.compiler.is_compiling():
            return out, weights()  # the compiler drops them if they are unused
        result = LazyWeights((out, None))
        result.compute = weights
        return result

    def is_plain(self) -> bool:
        return (
            self._qkv_same_embed_dim
            and self.in_proj_bias is not None
            and self.bias_k is None
            and not self.add_zero_attn
        )

    def project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One matrix product serves both when the queries are the keys."""
        sizes = [2 * self.embed_dim, self.embed_dim] if query is key else [self.embed_dim] * 3
        inputs = (query, value) if query is key else (query, key, value)
        parts = zip(inputs, self.in_proj_weight.split(sizes), self.in_proj_bias.split(sizes), strict=True)
        *first, v = [linear(*part) for part in parts]
        q, k = first[0].chunk(2, -1) if query is key else first
        return q, k, v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **masks: Any) -> Tensor:
        """From projected inputs to the module's output."""
        dropout_p = self.dropout if self.training else 0.0
        heads = ops.attention(self._heads(q), self._heads(k), self._heads(v), dropout_p=dropout_p, **masks)
        merged = heads.transpose(1, 2) if self.batch_first else heads.permute(2, 0, 1, 3)
        return linear(merged.flatten(2), self.out_proj.weight, self.out_proj.bias)

    def weights(self, q: Tensor, k: Tensor, hidden: Tensor | None = None) -> Tensor:
        """[B, H, Lq, Lk] from projected inputs, before dropout."""
        return attention_weights(self._heads(q), self._heads(k), hidden, self.head_dim**-0.5)

    def _heads(self, tokens: Tensor) -> Tensor:
        split = tokens.unflatten(2, (self.num_heads, self.head_dim))
        return split.transpose(1, 2) if self.batch_first else split.permute(1, 2, 0, 3)

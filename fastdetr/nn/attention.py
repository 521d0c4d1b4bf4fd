"""nn.MultiheadAttention on our attention op."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdetr import ops
from fastdetr.cpu.linear import linear
from fastdetr.nn.lazy_weights import lazy_weights
from fastdetr.nn.monkeypatches import is_monkeypatched
from fastdetr.nn.stock import has_hooks
from fastdetr.reference.attention import attention_weights, hidden_pairs


def has_plain_projections(module: nn.MultiheadAttention) -> bool:
    """Whether queries, keys and values share one size and one weight, with a bias and without added keys."""
    has_one_weight = module.in_proj_weight is not None and module.in_proj_bias is not None
    return has_one_weight and module.bias_k is None and not module.add_zero_attn


class MultiheadAttention(nn.MultiheadAttention):
    """nn.MultiheadAttention, with its arguments and state dict, on `ops.attention`.

    PyTorch's own code takes the calls that the op cannot, and any whose weights a hook may read.
    """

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
        """Returns the output and the attention weights, as nn.MultiheadAttention does."""
        is_additive = any([mask is not None and mask.dtype != torch.bool for mask in (key_padding_mask, attn_mask)])
        is_watched = need_weights and has_hooks(self)
        is_batch = query.dim() == 3 and not query.is_nested
        is_edited = is_monkeypatched(nn.MultiheadAttention.forward) or is_monkeypatched(F.multi_head_attention_forward)
        if is_additive or is_causal or is_watched or is_edited or not is_batch or not has_plain_projections(self):
            return super().forward(
                query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            )
        if attn_mask is not None and attn_mask.dim() == 3:
            attn_mask = attn_mask.unflatten(0, (-1, self.num_heads))
        q, k, v = self.project(query, key, value)
        out = self.attend(q, k, v, key_padding_mask=key_padding_mask, attn_mask=attn_mask)
        if not need_weights:
            return out, None
        return out, self._lazy_weights(q, k, hidden_pairs(key_padding_mask, attn_mask), average_attn_weights)

    def _lazy_weights(self, q: Tensor, k: Tensor, hidden: Tensor | None, averaged: bool) -> Tensor:
        q = self._heads(q)
        k = self._heads(k)
        images, heads, queries, head_dim = q.shape
        shape = images, heads, queries, k.shape[2]
        if hidden is not None:
            hidden = hidden.clone()  # the caller may fill its mask anew before it reads the weights
        dropout_p = self._dropout_p()
        drawn: list[Tensor] = []  # the backward pass must drop the same entries

        def weights(q: Tensor, k: Tensor) -> Tensor:
            per_head = attention_weights(q, k, hidden, head_dim**-0.5)
            if dropout_p > 0:
                if not drawn:
                    drawn.append(F.dropout(torch.ones_like(per_head), dropout_p))
                per_head = per_head * drawn[0]
            return per_head.mean(1) if averaged else per_head

        return lazy_weights(weights, (images, *shape[2:]) if averaged else shape, q, k)

    def project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the projected queries, keys and values, with all heads in the last dimension."""
        if query is key:  # one matrix product then serves both
            sizes = [2 * self.embed_dim, self.embed_dim]
            qk_weight, v_weight = self.in_proj_weight.split(sizes)
            qk_bias, v_bias = self.in_proj_bias.split(sizes)
            q, k = linear(query, qk_weight, qk_bias).chunk(2, -1)
            return q, k, linear(value, v_weight, v_bias)
        q_weight, k_weight, v_weight = self.in_proj_weight.chunk(3)
        q_bias, k_bias, v_bias = self.in_proj_bias.chunk(3)
        return linear(query, q_weight, q_bias), linear(key, k_weight, k_bias), linear(value, v_weight, v_bias)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        key_padding_mask: Tensor | None = None,
        query_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
    ) -> Tensor:
        """Returns the module's output for projected inputs. The masks are those of `ops.attention`."""
        heads = ops.attention(
            self._heads(q),
            self._heads(k),
            self._heads(v),
            key_padding_mask=key_padding_mask,
            query_padding_mask=query_padding_mask,
            attn_mask=attn_mask,
            dropout_p=self._dropout_p(),
        )
        merged = heads.transpose(1, 2) if self.batch_first else heads.permute(2, 0, 1, 3)
        return linear(merged.flatten(2), self.out_proj.weight, self.out_proj.bias)

    def weights(self, q: Tensor, k: Tensor, hidden: Tensor | None = None) -> Tensor:
        """Returns the attention weights [B, H, Lq, Lk] for projected inputs, before dropout."""
        return attention_weights(self._heads(q), self._heads(k), hidden, self.head_dim**-0.5)

    def _dropout_p(self) -> float:
        return self.dropout if self.training else 0.0

    def _heads(self, tokens: Tensor) -> Tensor:
        split = tokens.unflatten(2, (self.num_heads, self.head_dim))
        return split.transpose(1, 2) if self.batch_first else split.permute(1, 2, 0, 3)

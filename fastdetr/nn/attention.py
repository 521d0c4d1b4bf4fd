"""nn.MultiheadAttention on our attention op."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdetr import ops
from fastdetr.cpu.linear import linear
from fastdetr.nn.stock import has_hooks
from fastdetr.reference.attention import attention_weights, hidden_pairs


class LazyWeights(Tensor):
    """Attention weights that are computed when something first uses them.

    Most callers of nn.MultiheadAttention leave `need_weights` on, and then drop the weights.
    """

    compute: Callable[[], Tensor]

    @classmethod
    def of(cls, compute: Callable[[], Tensor]) -> Tensor:
        """Wraps the function that gives the weights. It will run in the present grad mode."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return compute()  # the compiler drops them if they are unused
        lazy = torch.empty(0).as_subclass(cls)
        needs_grad = torch.is_grad_enabled()

        def compute_as_now() -> Tensor:
            with torch.set_grad_enabled(needs_grad):
                return compute()

        lazy.compute = functools.cache(compute_as_now)
        return lazy

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*_computed(args), **{name: _computed(value) for name, value in (kwargs or {}).items()})


def _computed(argument: Any) -> Any:
    if isinstance(argument, LazyWeights):
        return argument.compute()
    if type(argument) in (list, tuple):
        return type(argument)(map(_computed, argument))
    return argument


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
        if is_additive or is_causal or is_watched or query.dim() != 3 or not has_plain_projections(self):
            return super().forward(
                query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            )
        if attn_mask is not None and attn_mask.dim() == 3:
            attn_mask = attn_mask.unflatten(0, (-1, self.num_heads))
        q, k, v = self.project(query, key, value)
        out = self.attend(q, k, v, key_padding_mask=key_padding_mask, attn_mask=attn_mask)
        if not need_weights:
            return out, None
        dropout_p = self._dropout_p()

        def weights() -> Tensor:
            per_head = F.dropout(self.weights(q, k, hidden_pairs(key_padding_mask, attn_mask)), dropout_p)
            return per_head.mean(1) if average_attn_weights else per_head

        return out, LazyWeights.of(weights)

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

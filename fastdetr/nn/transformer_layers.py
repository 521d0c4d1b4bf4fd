"""DETR's encoder and decoder layers. Tokens are [L, B, D], as in the original."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from fastdetr import ops
from fastdetr.config import ModelConfig
from fastdetr.cpu.linear import linear
from fastdetr.nn.attention import MultiheadAttention
from fastdetr.nn.stock import apply_linear, dropout_rate, has_hooks, is_stock
from fastdetr.reference.attention import padded_length
from fastdetr.reference.dropout import keys_taken


class Memory(NamedTuple):
    """The encoder's output, as the decoder attends to it."""

    keys: Tensor  # with positions added
    values: Tensor
    padding: Tensor | None


class Projected(NamedTuple):
    """One decoder layer's query projection, and its share of the projected memory."""

    query_weight: Tensor
    query_bias: Tensor
    keys: Tensor
    values: Tensor


def _call(attention: nn.Module, queries: Tensor, memory: Memory) -> Tensor:
    """Through the module itself, for a replaced or hooked one. Only a hook can see its weights."""
    watched = has_hooks(attention)
    return attention(queries, memory.keys, memory.values, key_padding_mask=memory.padding, need_weights=watched)[0]


class _Layer(nn.Module):
    self_attn: MultiheadAttention
    pre_norm: bool

    def _add_feed_forward(self, config: ModelConfig) -> None:
        self.linear1 = nn.Linear(config.hidden_dim, config.dim_feedforward)
        self.dropout = nn.Dropout(config.dropout)
        self.linear2 = nn.Linear(config.dim_feedforward, config.hidden_dim)

    def count_dropout_keys(self, tokens: Tensor, key_lengths: Sequence[int]) -> int:
        """How many keys a call on tokens [L, B, D] draws, given the length of what each attention module attends to."""
        length, batch, features = tokens.shape
        after_a_branch = keys_taken(length * batch + features)
        count = keys_taken(length * batch + self.linear1.out_features) + after_a_branch
        for keys in key_lengths:
            count += keys_taken(batch, self.self_attn.num_heads, padded_length(length) + padded_length(keys))
            count += after_a_branch
        return count

    def _residual(
        self, tokens: Tensor, branch: Callable[[Tensor], Tensor], dropout: nn.Dropout, norm: nn.LayerNorm
    ) -> Tensor:
        if self.pre_norm:
            return tokens + dropout(branch(norm(tokens)))
        if not (is_stock(dropout, nn.Dropout) and is_stock(norm, nn.LayerNorm) and norm.bias is not None):
            return norm(tokens + dropout(branch(tokens)))
        return ops.add_layer_norm(
            branch(tokens), tokens, norm.weight, norm.bias, dropout_p=dropout_rate(dropout), eps=norm.eps
        )

    def _self_attention(self, tokens: Tensor, positions: Tensor, padding: Tensor | None) -> Tensor:
        placed = tokens + positions
        if not is_stock(self.self_attn, MultiheadAttention):
            return _call(self.self_attn, placed, Memory(placed, tokens, padding))
        projected = self.self_attn.project(placed, placed, tokens)
        return self.self_attn.attend(*projected, key_padding_mask=padding, query_padding_mask=padding)

    def _feed_forward(self, tokens: Tensor) -> Tensor:
        hidden = apply_linear(self.linear1, tokens)
        if is_stock(self.dropout, nn.Dropout):
            return apply_linear(self.linear2, ops.bias_relu(hidden, dropout_p=dropout_rate(self.dropout)))
        return apply_linear(self.linear2, self.dropout(hidden.relu()))


class EncoderLayer(_Layer):
    """Self-attention and a feed-forward network, each with dropout, a residual connection and a LayerNorm."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.pre_norm = config.pre_norm
        self.self_attn = MultiheadAttention(config.hidden_dim, config.nheads, config.dropout)
        self._add_feed_forward(config)
        self.norm1 = nn.LayerNorm(config.hidden_dim)
        self.norm2 = nn.LayerNorm(config.hidden_dim)
        self.dropout1 = nn.Dropout(config.dropout)
        self.dropout2 = nn.Dropout(config.dropout)

    def forward(self, tokens: Tensor, positions: Tensor, padding: Tensor | None) -> Tensor:
        """Takes tokens and positions [L, B, D] and boolean padding [B, L], and returns the new tokens."""

        def self_attention(inputs: Tensor) -> Tensor:
            return self._self_attention(inputs, positions, padding)

        tokens = self._residual(tokens, self_attention, self.dropout1, self.norm1)
        return self._residual(tokens, self._feed_forward, self.dropout2, self.norm2)


class DecoderLayer(_Layer):
    """Like an encoder layer, with attention to the memory between its two parts."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.pre_norm = config.pre_norm
        self.self_attn = MultiheadAttention(config.hidden_dim, config.nheads, config.dropout)
        self.multihead_attn = MultiheadAttention(config.hidden_dim, config.nheads, config.dropout)
        self._add_feed_forward(config)
        self.norm1 = nn.LayerNorm(config.hidden_dim)
        self.norm2 = nn.LayerNorm(config.hidden_dim)
        self.norm3 = nn.LayerNorm(config.hidden_dim)
        self.dropout1 = nn.Dropout(config.dropout)
        self.dropout2 = nn.Dropout(config.dropout)
        self.dropout3 = nn.Dropout(config.dropout)

    def forward(self, tokens: Tensor, positions: Tensor, memory: Memory, projected: Projected | None = None) -> Tensor:
        """Takes the queries' tokens and positions [Q, B, D], and returns the new tokens."""

        def self_attention(queries: Tensor) -> Tensor:
            return self._self_attention(queries, positions, padding=None)

        def cross_attention(queries: Tensor) -> Tensor:
            placed = queries + positions
            if projected is None:
                return _call(self.multihead_attn, placed, memory)
            q = linear(placed, projected.query_weight, projected.query_bias)
            return self.multihead_attn.attend(q, projected.keys, projected.values, key_padding_mask=memory.padding)

        tokens = self._residual(tokens, self_attention, self.dropout1, self.norm1)
        tokens = self._residual(tokens, cross_attention, self.dropout2, self.norm2)
        return self._residual(tokens, self._feed_forward, self.dropout3, self.norm3)

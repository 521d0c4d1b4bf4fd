"""Scaled dot-product attention with boolean masks and dropout."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdetr.reference.dropout import keep_mask, keep_scale


class Inputs(NamedTuple):
    q: Tensor  # [B, H, Lq, D]
    k: Tensor  # [B, H, Lk, D]
    v: Tensor  # [B, H, Lk, D]
    key_padding_mask: Tensor | None  # [B, Lk]; in all three masks, True means ignore
    query_padding_mask: Tensor | None  # [B, Lq]
    attn_mask: Tensor | None  # broadcasts to [B, H, Lq, Lk]
    dropout_keys: Tensor | None  # [B, H, padded_length(Lq) + padded_length(Lk)]
    dropout_p: float
    scale: float
    allow_tf32: bool  # for the kernel; PyTorch's own products read the same setting themselves


def attention(inputs: Inputs) -> Tensor:
    """Returns dropout(softmax(q k^T scale)) v as [B, H, Lq, D], zero for a query that is padding or sees no key."""
    hidden = hidden_pairs(inputs.key_padding_mask, inputs.attn_mask)
    weights = attention_weights(inputs.q, inputs.k, hidden, inputs.scale)
    if inputs.dropout_keys is None:
        out = weights @ inputs.v
    else:
        keep = keep_mask(*split_dropout_keys(inputs), inputs.dropout_p)
        out = (weights * keep) @ inputs.v * keep_scale(inputs.dropout_p)
    return _zero_padded_queries(out, inputs.query_padding_mask)


def pytorch_attention(inputs: Inputs) -> Tensor:
    """The same through PyTorch's fused attention, whose dropout draws its own random numbers."""
    hidden = hidden_pairs(inputs.key_padding_mask, inputs.attn_mask)
    visible = None if hidden is None else ~hidden
    out = F.scaled_dot_product_attention(inputs.q, inputs.k, inputs.v, visible, inputs.dropout_p, scale=inputs.scale)
    if hidden is not None and not out.is_cpu:  # not every GPU backend zeroes a query that sees no key
        out = out.masked_fill(hidden.all(-1, keepdim=True), 0)
    return _zero_padded_queries(out, inputs.query_padding_mask)


def hidden_pairs(key_padding_mask: Tensor | None, attn_mask: Tensor | None) -> Tensor | None:
    """Joins both masks into one that broadcasts to [B, H, Lq, Lk]."""
    if key_padding_mask is None:
        return attn_mask
    hidden_keys = key_padding_mask[:, None, None, :]
    if attn_mask is None:
        return hidden_keys
    return hidden_keys | attn_mask


def attention_weights(q: Tensor, k: Tensor, hidden: Tensor | None, scale: float) -> Tensor:
    """Returns the probabilities [B, H, Lq, Lk], which are zero for a query that may see no key."""
    scores = (q * scale) @ k.transpose(-1, -2)
    if hidden is None:
        return scores.softmax(-1)
    sees_nothing = hidden.all(-1, keepdim=True)
    scores = scores.masked_fill(hidden & ~sees_nothing, -torch.inf)
    return scores.softmax(-1).masked_fill(sees_nothing, 0)


def padded_length(length: int) -> int:
    """Per-token side arrays hold whole tiles, so that the kernels read them without masks."""
    return (length + 127) // 128 * 128


def dropout_keys_shape(q: Tensor, k: Tensor) -> tuple[int, int, int]:
    """Each head has the keys of its queries, and then those of its keys."""
    return q.shape[0], q.shape[1], padded_length(q.shape[2]) + padded_length(k.shape[2])


def split_dropout_keys(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Returns the dropout keys of the queries [B, H, Lq] and of the keys [B, H, Lk]."""
    assert inputs.dropout_keys is not None
    queries = inputs.q.shape[2]
    keys = inputs.k.shape[2]
    return inputs.dropout_keys.narrow(2, 0, queries), inputs.dropout_keys.narrow(2, padded_length(queries), keys)


def _zero_padded_queries(out: Tensor, query_padding_mask: Tensor | None) -> Tensor:
    if query_padding_mask is None:
        return out
    return out.masked_fill(query_padding_mask[:, None, :, None], 0)

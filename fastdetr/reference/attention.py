import torch
from torch import Tensor

from fastdetr.reference.dropout import draw_keys, keep_mask, keep_scale


def hidden_pairs(key_padding_mask: Tensor | None, attn_mask: Tensor | None) -> Tensor | None:
    """Both masks as one that broadcasts to [B, H, Lq, Lk]."""
    if key_padding_mask is None:
        return attn_mask
    hidden = key_padding_mask[:, None, None, :]
    return hidden if attn_mask is None else hidden | attn_mask


def attention_weights(q: Tensor, k: Tensor, hidden: Tensor | None, scale: float) -> Tensor:
    """Probabilities [B, H, Lq, Lk]; zero for a query that may see no key."""
    scores = (q * scale) @ k.transpose(-1, -2)
    if hidden is None:
        return scores.softmax(-1)
    blind = hidden.all(-1, keepdim=True)
    return scores.masked_fill(hidden & ~blind, -torch.inf).softmax(-1).masked_fill(blind, 0)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_padding_mask: Tensor | None,
    query_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    dropout_keys: Tensor | None,
    dropout_p: float,
    scale: float,
) -> Tensor:
    """`dropout_keys` is [B, H, padded_length(Lq) + padded_length(Lk)]."""
    weights = attention_weights(q, k, hidden_pairs(key_padding_mask, attn_mask), scale)
    if dropout_keys is None:
        out = weights @ v
    else:
        query_keys = dropout_keys[..., : q.shape[2]]
        key_keys = dropout_keys[..., padded_length(q.shape[2]) :][..., : k.shape[2]]
        out = (weights * keep_mask(query_keys, key_keys, dropout_p)) @ v * keep_scale(dropout_p)
    return out if query_padding_mask is None else out.masked_fill(query_padding_mask[:, None, :, None], 0)


def padded_length(length: int) -> int:
    """Per-token side arrays hold whole tiles, so that the kernels read them without masks."""
    return (length + 127) // 128 * 128


def draw_dropout_keys(q: Tensor, k: Tensor) -> Tensor:
    return draw_keys(*q.shape[:2], padded_length(q.shape[2]) + padded_length(k.shape[2]), device=q.device)

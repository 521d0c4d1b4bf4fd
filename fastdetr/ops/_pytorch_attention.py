"""What `auto` runs in place of the attention kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdetr.reference import attention as reference

_SCORES_PER_STEP = 1 << 20


def pytorch_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_padding_mask: Tensor | None,
    query_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    dropout_p: float,
    scale: float,
) -> Tensor:
    hidden = reference.hidden_pairs(key_padding_mask, attn_mask)
    out = F.scaled_dot_product_attention(q, k, v, None if hidden is None else ~hidden, dropout_p, scale=scale)
    if hidden is not None and not q.is_cpu:  # not every GPU backend zeroes a query that sees no key
        out = out.masked_fill(hidden.all(-1, keepdim=True), 0)
    return out if query_padding_mask is None else out.masked_fill(query_padding_mask[:, None, :, None], 0)


def attention_on_cpu(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_padding_mask: Tensor | None,
    query_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    dropout_p: float,
    scale: float,
) -> Tensor:
    """Image by image, without trailing padding. With dropout PyTorch's own path is slower than the
    reference, which then takes as many heads at a time as stay in cache."""
    if dropout_p == 0 and (key_padding_mask is None or not key_padding_mask.any()):
        return pytorch_attention(q, k, v, None, query_padding_mask, attn_mask, 0, scale)
    results = []
    for image, (own_q, own_k, own_v) in enumerate(zip(q.split(1), k.split(1), v.split(1), strict=True)):
        (queries, query_mask), (keys, key_mask) = (
            _cropped(query_padding_mask, image, q.shape[2]),
            _cropped(key_padding_mask, image, k.shape[2]),
        )
        pairs = None if attn_mask is None else attn_mask.expand(*q.shape[:3], -1)[image : image + 1, :, :queries, :keys]
        cropped = own_q[:, :, :queries], own_k[:, :, :keys], own_v[:, :, :keys]
        if dropout_p == 0:
            out = pytorch_attention(*cropped, key_mask, query_mask, pairs, 0, scale)
        else:
            heads = max(1, _SCORES_PER_STEP // (queries * keys))
            noise = reference.draw_dropout_keys(*cropped[:2])
            split_q, split_k, split_v, split_noise = (tensor.split(heads, 1) for tensor in (*cropped, noise))
            split_pairs = [None] * len(split_q) if pairs is None else pairs.split(heads, 1)
            parts = zip(split_q, split_k, split_v, split_pairs, split_noise, strict=True)
            out = torch.cat(
                [reference.attention(a, b, c, key_mask, query_mask, d, e, dropout_p, scale) for a, b, c, d, e in parts],
                1,
            )
        results.append(F.pad(out, (0, 0, 0, q.shape[2] - queries)))
    return torch.cat(results)


def _cropped(padding: Tensor | None, image: int, length: int) -> tuple[int, Tensor | None]:
    """The length up to the last real token, and the mask of that part if it has holes."""
    if padding is None:
        return length, None
    real = (~padding[image]).nonzero()
    length = int(real[-1]) + 1 if len(real) else 1
    return length, None if len(real) == length else padding[image : image + 1, :length]

"""Attention on a CPU: image by image without the padding, and with dropout a few heads at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdetr.reference import attention as reference
from fastdetr.reference.attention import Inputs, padded_length

_PRODUCTS_WORTH_CROPPING = 1 << 24
_SCORES_THAT_FIT_IN_CACHE = 1 << 20


def attention(inputs: Inputs) -> Tensor:
    """Gives the reference's result, dropping the same entries."""
    images, _, queries, _ = inputs.q.shape
    has_padding = inputs.key_padding_mask is not None and bool(inputs.key_padding_mask.any())
    if not has_padding:
        inputs = inputs._replace(key_padding_mask=None)
    is_large = inputs.q.numel() * inputs.k.shape[2] >= _PRODUCTS_WORTH_CROPPING
    if inputs.dropout_keys is None and not (has_padding and is_large):
        return reference.pytorch_attention(inputs)
    if not is_large:  # with dropout, PyTorch's own attention is slower than the plain formula
        return reference.attention(inputs)

    results = []
    # Unlike indexing, splitting costs the backward pass one copy for all the images.
    for image, q, k, v in zip(range(images), inputs.q.split(1), inputs.k.split(1), inputs.v.split(1), strict=True):
        own = _cropped(inputs, image, q, k, v)
        out = reference.pytorch_attention(own) if own.dropout_keys is None else _by_heads(own)
        results.append(F.pad(out, (0, 0, 0, queries - out.shape[2])))
    return torch.cat(results)


def _cropped(inputs: Inputs, image: int, q: Tensor, k: Tensor, v: Tensor) -> Inputs:
    """One image's inputs, without trailing padding."""
    queries, query_mask = _without_trailing_padding(inputs.query_padding_mask, image, q.shape[2])
    keys, key_mask = _without_trailing_padding(inputs.key_padding_mask, image, k.shape[2])
    own = inputs._replace(
        q=q[:, :, :queries],
        k=k[:, :, :keys],
        v=v[:, :, :keys],
        key_padding_mask=key_mask,
        query_padding_mask=query_mask,
    )
    if inputs.attn_mask is not None:
        attn_mask = inputs.attn_mask.expand(*inputs.q.shape[:3], k.shape[2])
        own = own._replace(attn_mask=attn_mask[image, None, :, :queries, :keys])
    if inputs.dropout_keys is not None:
        of_queries, of_keys = inputs.dropout_keys[image, None].tensor_split([padded_length(q.shape[2])], 2)
        own = own._replace(dropout_keys=torch.cat([of_queries[..., : padded_length(queries)], of_keys], 2))
    return own


def _without_trailing_padding(padding: Tensor | None, image: int, length: int) -> tuple[int, Tensor | None]:
    """The length up to the last real token, and the mask of that part if it has holes."""
    if padding is None:
        return length, None
    real = (~padding[image]).nonzero()
    length = int(real[-1]) + 1 if len(real) else 1
    if len(real) == length:
        return length, None
    return length, padding[image, None, :length]


def _by_heads(inputs: Inputs) -> Tensor:
    """The reference, on as many of one image's heads at a time as stay in cache."""
    assert inputs.dropout_keys is not None
    step = max(1, _SCORES_THAT_FIT_IN_CACHE // (inputs.q.shape[2] * inputs.k.shape[2]))
    results = []
    parts = zip(inputs.q.split(step, 1), inputs.k.split(step, 1), inputs.v.split(step, 1), strict=True)
    for index, (q, k, v) in enumerate(parts):
        heads = slice(index * step, (index + 1) * step)
        some = inputs._replace(q=q, k=k, v=v, dropout_keys=inputs.dropout_keys[:, heads])
        if inputs.attn_mask is not None:
            some = some._replace(attn_mask=inputs.attn_mask[:, heads])
        results.append(reference.attention(some))
    return torch.cat(results, 1)

"""Multi-head attention with padding masks and dropout."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from fastdetr.cpu import attention as cpu
from fastdetr.ops.machinery.library import differentiable, launched_by
from fastdetr.ops.machinery.samples import Draw, Sample
from fastdetr.ops.machinery.validation import (
    autocast_dtype,
    check_dropout,
    check_same_device,
    check_shape,
    unsupported_dtype,
)
from fastdetr.ops.registry import Op
from fastdetr.reference import attention as reference
from fastdetr.reference.attention import Inputs, dropout_keys_shape, padded_length
from fastdetr.reference.dropout import draw_keys

MAX_HEAD_DIM = 128
# Each dtype that the kernel takes, and whether with TF32.
_NUMBERS = ((torch.bfloat16, False), (torch.float16, False), (torch.float32, False), (torch.float32, True))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    key_padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    query_padding_mask: Tensor | None = None,
) -> Tensor:
    """Computes dropout(softmax(q k^T scale)) v. The masks are boolean, and True means ignore.

    Args:
        q: [B, H, Lq, D], with any strides, like the next two.
        k: [B, H, Lk, D].
        v: [B, H, Lk, D].
        key_padding_mask: [B, Lk].
        attn_mask: [Lq, Lk], or a 4-D mask that broadcasts to [B, H, Lq, Lk].
        dropout_p: The share of the attention weights to drop.
        scale: By default 1 / sqrt(D).
        query_padding_mask: [B, Lq]. It marks queries whose result is not needed.

    Returns:
        [B, H, Lq, D]. A query that is padding, or that may see no key, gives zeros.
    """
    dtype = autocast_dtype(q)
    if dtype is not None:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    _check_heads(q, k, v)
    _check_masks(q, k, key_padding_mask, query_padding_mask, attn_mask)
    check_dropout(dropout_p)
    if scale is None:
        scale = q.shape[3] ** -0.5
    elif scale <= 0:  # the kernel scales after taking maxima
        q = q * scale
        scale = 1.0
    inputs = Inputs(
        q=q,
        k=k,
        v=v,
        key_padding_mask=key_padding_mask,
        query_padding_mask=query_padding_mask,
        attn_mask=attn_mask,
        dropout_keys=draw_keys(*dropout_keys_shape(q, k), device=q.device) if dropout_p > 0 else None,
        dropout_p=float(dropout_p),
        scale=float(scale),
        allow_tf32=q.dtype == torch.float32 and _tf32_is_allowed(),
    )
    return OP(inputs)


def _check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    is_4d = q.dim() == k.dim() == v.dim() == 4
    if not is_4d or k.shape[:3] != v.shape[:3] or k.shape[:2] != q.shape[:2] or k.shape[3] != q.shape[3]:
        shapes = [tuple(tensor.shape) for tensor in (q, k, v)]
        raise ValueError(f"q, k and v must be [B, H, Lq, D], [B, H, Lk, D] and [B, H, Lk, D], got {shapes}")
    if not (q.is_floating_point() and q.dtype == k.dtype == v.dtype):
        raise ValueError(f"q, k and v must share a floating-point dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    check_same_device(q=q, k=k, v=v)


def _check_masks(
    q: Tensor, k: Tensor, key_padding_mask: Tensor | None, query_padding_mask: Tensor | None, attn_mask: Tensor | None
) -> None:
    masks = {"key_padding_mask": key_padding_mask, "query_padding_mask": query_padding_mask, "attn_mask": attn_mask}
    for name, mask in masks.items():
        if mask is not None and mask.dtype != torch.bool:
            raise ValueError(f"{name} must be boolean (True = ignore), got {mask.dtype}")
    check_same_device(q=q, **masks)
    batch, heads, queries, _ = q.shape
    keys = k.shape[2]
    check_shape("key_padding_mask", key_padding_mask, (batch, keys))
    check_shape("query_padding_mask", query_padding_mask, (batch, queries))
    if attn_mask is None:
        return
    if attn_mask.dim() != 4:
        check_shape("attn_mask", attn_mask, (queries, keys))
        return
    full = (batch, heads, queries, keys)
    for size, full_size in zip(attn_mask.shape, full, strict=True):
        if size != 1 and size != full_size:
            raise ValueError(f"a 4-D attn_mask must broadcast to {full}, got {tuple(attn_mask.shape)}")


@torch.compiler.assume_constant_result
def _tf32_is_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _declines(inputs: Inputs) -> str | None:
    head_dim = inputs.q.shape[3]
    if head_dim > MAX_HEAD_DIM or inputs.v.shape[3] != head_dim:
        return f"it needs one head size of at most {MAX_HEAD_DIM} for q, k and v"
    return unsupported_dtype(inputs.q)


def _fallback_is_faster(inputs: Inputs) -> str | None:
    if inputs.q.dtype == torch.float32 and not inputs.allow_tf32:
        return "without TF32, PyTorch's attention still uses tensor cores and the kernel does not"
    return None


def _variant(inputs: Inputs) -> str:
    numbers = "tf32" if inputs.allow_tf32 else str(inputs.q.dtype).removeprefix("torch.")
    for head_dim in (32, 64):
        if inputs.q.shape[3] <= head_dim:
            return f"{numbers}, heads to {head_dim}"
    return f"{numbers}, heads to {MAX_HEAD_DIM}"


def _empty_heads(like: Tensor) -> Tensor:
    """Laid out so that merging the heads back into the caller's layout needs no copy."""
    batch, heads, length, head_dim = like.shape
    if like.stride(2) > like.stride(0):
        return like.new_empty(length, batch, heads, head_dim).permute(1, 2, 0, 3)
    return like.new_empty(batch, length, heads, head_dim).transpose(1, 2)


@launched_by("attention_mask_bits", "fastdetr.kernels.attention_mask.pack")
def _as_bits(attn_mask: Tensor) -> Tensor:
    batch, heads, queries, keys = attn_mask.shape
    return attn_mask.new_empty(batch, heads, padded_length(keys) // 32, padded_length(queries), dtype=torch.int32)


@launched_by("attention", "fastdetr.kernels.attention.forward")
def _forward(inputs: Inputs) -> tuple[Tensor, Tensor]:
    batch, heads, queries, _ = inputs.q.shape
    log_sum_exp = inputs.q.new_empty(batch, heads, padded_length(queries), dtype=torch.float32)
    return _empty_heads(inputs.q), log_sum_exp


@launched_by("attention_backward", "fastdetr.kernels.attention.backward")
def _backward(inputs: Inputs, out: Tensor, lse: Tensor, grad_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _empty_heads(inputs.q), _empty_heads(inputs.k), _empty_heads(inputs.v)


_with_lse = differentiable(_forward, _backward, outputs=["out", "lse"], gradients=["q", "k", "v"])


def _kernel(inputs: Inputs) -> Tensor:
    if inputs.attn_mask is not None:  # packed once, and then only the bits are kept for the backward pass
        mask = inputs.attn_mask if inputs.attn_mask.dim() == 4 else inputs.attn_mask[None, None]
        inputs = inputs._replace(attn_mask=_as_bits(mask.expand(-1, -1, inputs.q.shape[2], inputs.k.shape[2])))
    out, _ = _with_lse(inputs)
    return out


def _sample(
    draw: Draw,
    *,
    dtype: torch.dtype,
    tf32: bool = False,
    head_dim: int = 32,
    heads: int = 8,
    queries: int = 850,
    keys: int = 850,
    masks: tuple[str, ...] = ("keys", "queries"),
    dropout_p: float = 0.1,
) -> Inputs:
    """With DETR's strides: tokens are outermost, and each tensor is part of a wider projection."""
    queries, keys = draw.length(queries), draw.length(keys)

    def projection(length: int) -> Tensor:
        return draw.normal(length, 2, 2 * heads, head_dim, dtype=dtype)[:, :, :heads].permute(1, 2, 0, 3)

    def padding(length: int) -> Tensor:
        """The second image ends early, and both have holes."""
        real_length = draw.counts(3, length)[:2, None]
        return (draw.steps(length) >= real_length) | draw.mask(2, length, share=0.01)

    q, k, v = projection(queries), projection(keys), projection(keys)
    pair_shape = (2, heads, queries, keys) if "heads" in masks else (queries, keys)
    return Inputs(
        q=q,
        k=k,
        v=v,
        key_padding_mask=padding(keys) if "keys" in masks else None,
        query_padding_mask=padding(queries) if "queries" in masks else None,
        attn_mask=draw.mask(*pair_shape, share=0.4) if "pairs" in masks else None,
        dropout_keys=draw.dropout_keys(*dropout_keys_shape(q, k)) if dropout_p else None,
        dropout_p=dropout_p,
        scale=head_dim**-0.5,
        allow_tf32=tf32,
    )


def _samples() -> Iterator[Sample]:
    for dtype, tf32 in _NUMBERS:
        precision = torch.float16 if tf32 else dtype  # TF32 has as many digits
        for head_dim in (32, 64, MAX_HEAD_DIM):
            make = partial(_sample, dtype=dtype, tf32=tf32, head_dim=head_dim)
            split_keys = partial(make, heads=1, queries=40, keys=520)
            pairs = partial(make, head_dim=head_dim - 8, heads=1, queries=70, keys=90, masks=("pairs",), dropout_p=0.0)
            yield Sample("padding, dropout and split keys", split_keys, precision, rare=head_dim > 32)
            yield Sample("attn_mask and a narrower head", pairs, precision, rare=head_dim > 32)
            if dtype != torch.float16:  # it has bf16's tilings
                yield Sample("encoder", make, precision, large=True)
    large = partial(Sample, precision=torch.bfloat16, large=True)
    half = partial(_sample, dtype=torch.bfloat16)
    yield large("cross-attention", partial(half, queries=100, masks=("keys",)))
    yield large("attn_mask", partial(half, masks=("pairs",)))
    yield large("attn_mask per head", partial(half, queries=100, keys=4096, masks=("pairs", "heads"), dropout_p=0.0))
    yield large("heads of 24", partial(half, head_dim=24))
    yield large("inference", partial(half, dtype=torch.float16, dropout_p=0.0), trains=False)


OP: Op[Inputs, Tensor] = Op(
    name="attention",
    reference=reference.attention,
    kernel=_kernel,
    cpu=cpu.attention,
    fallback=reference.pytorch_attention,
    samples=_samples,
    gradients=("q", "k", "v"),
    declines=_declines,
    fallback_is_faster=_fallback_is_faster,
    variant=_variant,
)

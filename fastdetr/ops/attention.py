from typing import Any

import torch
from torch import Tensor

from fastdetr.ops._library import autocast_dtype, check_dropout, define, differentiate, unsupported_dtype
from fastdetr.ops._pytorch_attention import attention_on_cpu, pytorch_attention
from fastdetr.reference import attention as reference
from fastdetr.reference.attention import padded_length
from fastdetr.reference.dropout import kernel_arguments
from fastdetr.runtime.backends import current_backend, on_host, use_kernel

MAX_HEAD_SIZE = 128
_PRODUCTS_WORTH_CROPPING = 1 << 24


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
    """softmax(q k^T scale) v for [B, H, L, D] tensors with any strides.

    The masks are boolean, and True means ignore: `key_padding_mask` [B, Lk], `attn_mask` [Lq, Lk] or
    anything that broadcasts to [B, H, Lq, Lk], and `query_padding_mask` [B, Lq]. A query that is
    padding, or that may see no key, gives zeros.
    """
    if dtype := autocast_dtype(q):
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    _check(q, k, v, key_padding_mask, query_padding_mask, attn_mask)
    check_dropout(dropout_p)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    masks = key_padding_mask, query_padding_mask, attn_mask

    auto = current_backend() == "auto"
    if auto and on_host(q) and q.numel() * k.shape[2] >= _PRODUCTS_WORTH_CROPPING:
        return attention_on_cpu(q, k, v, *masks, dropout_p, scale)
    fused = not (auto and _tensor_cores_need_pytorch(q.device, q.dtype)) and use_kernel(
        "attention", q.device, _unsupported(q, v)
    )
    if auto and not fused and not (q.is_cpu and dropout_p > 0):
        return pytorch_attention(q, k, v, *masks, dropout_p, scale)
    dropout_keys = reference.draw_dropout_keys(q, k) if dropout_p > 0 else None
    if not fused:
        return reference.attention(q, k, v, *masks, dropout_keys, dropout_p, scale)
    if scale <= 0:  # the kernel scales after taking maxima
        q, scale = q * scale, 1.0
    return _forward(q, k, v, *masks, dropout_keys, float(dropout_p), float(scale))[0]


def _check(q: Tensor, k: Tensor, v: Tensor, *masks: Tensor | None) -> None:
    if (
        any([t.dim() != 4 for t in (q, k, v)])
        or k.shape[:3] != v.shape[:3]
        or k.shape != (*q.shape[:2], k.shape[2], q.shape[3])
    ):
        shapes = [tuple(tensor.shape) for tensor in (q, k, v)]
        raise ValueError(f"q, k and v must be [B, H, Lq, D], [B, H, Lk, D] and [B, H, Lk, D], got {shapes}")
    if not q.is_floating_point() or any([t.dtype != q.dtype or t.device != q.device for t in (k, v)]):
        given = [f"{tensor.dtype} on {tensor.device}" for tensor in (q, k, v)]
        raise ValueError(f"q, k and v must share a floating-point dtype and a device, got {given}")
    batch, heads, queries, keys = *q.shape[:3], k.shape[2]
    shapes = [(batch, keys), (batch, queries), (batch, heads, queries, keys)]
    for name, mask, shape in zip(("key_padding_mask", "query_padding_mask", "attn_mask"), masks, shapes, strict=True):
        if mask is None:
            continue
        if mask.dtype != torch.bool or mask.device != q.device:
            raise ValueError(f"{name} must be boolean (True = ignore) on {q.device}, got {mask.dtype} on {mask.device}")
        leading = zip(mask.shape[:-2], shape, strict=False)
        if (
            mask.dim() not in (2, len(shape))
            or mask.shape[-2:] != shape[-2:]
            or any([n != 1 and n != m for n, m in leading])
        ):
            raise ValueError(f"{name} must have shape {shape[-2:]}, got {tuple(mask.shape)}")


def _unsupported(q: Tensor, v: Tensor) -> str | None:
    if q.shape[3] > MAX_HEAD_SIZE or v.shape[3] != q.shape[3]:
        return f"it needs one head size of at most {MAX_HEAD_SIZE} for q, k and v"
    return unsupported_dtype(q)


@torch.compiler.assume_constant_result
def _tensor_cores_need_pytorch(device: torch.device, dtype: torch.dtype) -> bool:
    """In strict fp32 PyTorch emulates the products on tensor cores, and the kernel does without them."""
    return device.type == "cuda" and dtype == torch.float32 and not _tf32_allowed()


def _tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The result, and each query's log-sum-exp for the backward pass."""
    return _like(q), q.new_empty(*q.shape[:2], padded_length(q.shape[2]), dtype=torch.float32)


def _like(heads: Tensor) -> Tensor:
    """Empty, and laid out so that merging the heads back into the caller's layout needs no copy."""
    batch, count, length, size = heads.shape
    if heads.stride(2) > heads.stride(0):
        return heads.new_empty(length, batch, count, size).permute(1, 2, 0, 3)
    return heads.new_empty(batch, length, count, size).transpose(1, 2)


def _run_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_padding_mask: Tensor | None,
    query_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    dropout_keys: Tensor | None,
    dropout_p: float,
    scale: float,
) -> tuple[Tensor, Tensor]:
    from fastdetr.kernels.attention import Call

    out, lse = _outputs(q)
    masks = key_padding_mask, query_padding_mask, attn_mask
    Call(q, k, v, masks, kernel_arguments(dropout_keys, dropout_p), scale, _tf32_allowed()).forward(out, lse)
    return out, lse


def _input_gradients(
    grad_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return _like(q), _like(k), _like(v)


def _run_backward(
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_padding_mask: Tensor | None,
    query_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    dropout_keys: Tensor | None,
    dropout_p: float,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    from fastdetr.kernels.attention import Call

    grads = _input_gradients(grad_out, out, lse, q, k, v)
    masks = key_padding_mask, query_padding_mask, attn_mask
    Call(q, k, v, masks, kernel_arguments(dropout_keys, dropout_p), scale, _tf32_allowed()).backward(
        grad_out, out, lse, *grads
    )
    return grads


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:7])
    ctx.settings = inputs[7:]


def _gradients(ctx: Any, grad_out: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    return *_backward(grad_out, *ctx.saved_tensors, *ctx.settings), *[None] * 6


_forward = define("attention", _run_forward, _outputs)
_backward = define("attention_backward", _run_backward, _input_gradients)
differentiate(_forward, _gradients, _remember)

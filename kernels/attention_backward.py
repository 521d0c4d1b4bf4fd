"""Attention's backward pass. Each gradient has one writer, so repeated runs give the same bits."""

import triton
import triton.language as tl

from .attention_mask import hide_pairs
from .attention_tiles import (
    SIZES,
    extent,
    head_of,
    in_base_2,
    is_real,
    key_range,
    load_rows,
    locate,
    padded,
    store_rows,
)
from .dropout import drop, keep_mask


@triton.jit(do_not_specialize=SIZES)
def attention_grad_queries(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    key_mask: tl.tensor, query_mask: tl.tensor, pair_bits: tl.tensor, pair_strides: tl.tuple,
    dropout_keys: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor, scale: tl.tensor,
    heads: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    GradOut: tl.tensor, grad_out_strides: tl.tuple, Lse: tl.tensor, Delta: tl.tensor,
    Out: tl.tensor, out_strides: tl.tuple, GradQ: tl.tensor, grad_q_strides: tl.tuple, splits: tl.tensor,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes BLOCK_Q queries over one split of the keys. GradQ is [splits * B, H, Lq, D].

    It also writes Delta, each query's out . grad_out without the dropout scale, for the next kernel.
    """
    blocks = padded(queries) // BLOCK_Q
    block, flat_head, image, head = locate(blocks, heads)
    split, first_query = tl.program_id(1), block * BLOCK_Q
    query = first_query + tl.arange(0, BLOCK_Q)
    lse = tl.load(Lse + flat_head * padded(queries) + query)
    start, first_padded, stop = key_range(key_mask, image, keys, lse != float("inf"), split, splits, BLOCK_K)

    q = load_rows(head_of(Q, q_strides, image, head), first_query, queries, BLOCK_Q, HEAD_DIM, BLOCK_D)
    out = load_rows(head_of(Out, out_strides, image, head), first_query, queries, BLOCK_Q, HEAD_DIM, BLOCK_D)
    grad_out = load_rows(
        head_of(GradOut, grad_out_strides, image, head), first_query, queries, BLOCK_Q, HEAD_DIM, BLOCK_D
    )
    # The dropout scale is applied once at the end, not to every pair.
    delta = tl.sum(out.to(tl.float32) * grad_out.to(tl.float32), 1) / tl.maximum(keep_scale, 1.0)
    tl.store(Delta + flat_head * padded(queries) + query, delta, split == 0)
    k_rows, v_rows = head_of(K, k_strides, image, head), head_of(V, v_strides, image, head)
    if pair_bits is not None:
        pair_bits += image * pair_strides[0] + head * pair_strides[1]
    if dropout_keys is not None:
        dropout_keys += flat_head * (padded(queries) + padded(keys))
        query_keys = tl.load(dropout_keys + query)

    grad_q = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for first in range(start, stop, BLOCK_K):
        key = tl.multiple_of(first, BLOCK_K) + tl.arange(0, BLOCK_K)
        k = load_rows(k_rows, first, keys, BLOCK_K, HEAD_DIM, BLOCK_D)
        v = load_rows(v_rows, first, keys, BLOCK_K, HEAD_DIM, BLOCK_D)
        exponents = tl.dot(q, tl.trans(k), input_precision=PRECISION) * in_base_2(scale) - lse[:, None]
        if pair_bits is not None:
            exponents = hide_pairs(exponents, pair_bits, query, queries, first, KEY_AXIS=1)
        if first >= first_padded:
            exponents = tl.where(is_real(key_mask, image, key, keys)[None, :], exponents, -float("inf"))
        grad_weights = tl.dot(grad_out, tl.trans(v), input_precision=PRECISION)
        if dropout_keys is not None:
            key_keys = tl.load(dropout_keys + padded(queries) + key)
            grad_weights = tl.where(keep_mask(query_keys, key_keys, threshold), grad_weights, 0.0)
        grad_scores = tl.exp2(exponents) * (grad_weights - delta[:, None])
        grad_q = tl.dot(grad_scores.to(k.dtype), k, grad_q, input_precision=PRECISION)

    images = tl.num_programs(0) // blocks // heads
    grad_q_rows = head_of(GradQ, grad_q_strides, split * images + image, head)
    store_rows(grad_q_rows, first_query, queries, grad_q * (scale * keep_scale), HEAD_DIM)


@triton.jit(do_not_specialize=[name for name in SIZES if name != "splits"])
def attention_grad_keys(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    key_mask: tl.tensor, query_mask: tl.tensor, pair_bits: tl.tensor, pair_strides: tl.tuple,
    dropout_keys: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor, scale: tl.tensor,
    heads: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    GradOut: tl.tensor, grad_out_strides: tl.tuple, Lse: tl.tensor, Delta: tl.tensor,
    GradK: tl.tensor, grad_k_strides: tl.tuple, GradV: tl.tensor, grad_v_strides: tl.tuple,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes BLOCK_K keys and values over all queries. Its tiles are [key, query]."""
    block, flat_head, image, head = locate(tl.cdiv(keys, BLOCK_K), heads)
    first_key = block * BLOCK_K
    key = first_key + tl.arange(0, BLOCK_K)
    live = is_real(key_mask, image, key, keys)
    stop = tl.where(tl.max(live.to(tl.int32)) > 0, extent(query_mask, image, queries)[1], 0)

    k = load_rows(head_of(K, k_strides, image, head), first_key, keys, BLOCK_K, HEAD_DIM, BLOCK_D)
    v = load_rows(head_of(V, v_strides, image, head), first_key, keys, BLOCK_K, HEAD_DIM, BLOCK_D)
    q_rows, grad_out_rows = head_of(Q, q_strides, image, head), head_of(GradOut, grad_out_strides, image, head)
    Lse += flat_head * padded(queries)
    Delta += flat_head * padded(queries)
    if pair_bits is not None:
        pair_bits += image * pair_strides[0] + head * pair_strides[1]
    if dropout_keys is not None:
        dropout_keys += flat_head * (padded(queries) + padded(keys))
        key_keys = tl.load(dropout_keys + padded(queries) + key)

    grad_k = tl.zeros([BLOCK_K, BLOCK_D], tl.float32)
    grad_v = tl.zeros([BLOCK_K, BLOCK_D], tl.float32)
    for first in range(0, stop, BLOCK_Q):
        query = tl.multiple_of(first, BLOCK_Q) + tl.arange(0, BLOCK_Q)
        q = load_rows(q_rows, first, queries, BLOCK_Q, HEAD_DIM, BLOCK_D)
        grad_out = load_rows(grad_out_rows, first, queries, BLOCK_Q, HEAD_DIM, BLOCK_D)
        exponents = tl.dot(k, tl.trans(q), input_precision=PRECISION) * in_base_2(scale) - tl.load(Lse + query)[None, :]
        if pair_bits is not None:
            exponents = hide_pairs(exponents, pair_bits, query, queries, first_key, KEY_AXIS=0)
        weights = tl.exp2(exponents)
        kept = weights
        grad_weights = tl.dot(v, tl.trans(grad_out), input_precision=PRECISION)
        if dropout_keys is not None:
            keep = keep_mask(key_keys, tl.load(dropout_keys + query), threshold)
            kept = drop(weights, keep, keep_scale)
            grad_weights = tl.where(keep, grad_weights, 0.0)
        grad_v = tl.dot(kept.to(q.dtype), grad_out, grad_v, input_precision=PRECISION)
        grad_scores = weights * (grad_weights - tl.load(Delta + query)[None, :])
        grad_k = tl.dot(grad_scores.to(q.dtype), q, grad_k, input_precision=PRECISION)

    # A padding key only ever spoils its own row, so the loop need not mask it.
    grad_k = tl.where(live[:, None], grad_k * (scale * keep_scale), 0.0)
    grad_v = tl.where(live[:, None], grad_v * keep_scale, 0.0)
    store_rows(head_of(GradK, grad_k_strides, image, head), first_key, keys, grad_k, HEAD_DIM)
    store_rows(head_of(GradV, grad_v_strides, image, head), first_key, keys, grad_v, HEAD_DIM)

"""Attention's forward pass with an online softmax. Log-sum-exps are in base 2."""

import triton
import triton.language as tl

from .attention_mask import hide_pairs
from .attention_tiles import (
    SIZES,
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
def attention_forward(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    key_mask: tl.tensor, query_mask: tl.tensor, pair_bits: tl.tensor, pair_strides: tl.tuple,
    dropout_keys: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor, scale: tl.tensor,
    heads: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    Out: tl.tensor, out_strides: tl.tuple, Lse: tl.tensor, splits: tl.tensor,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes BLOCK_Q queries of one head over one split of its keys.

    Out is [splits * B, H, Lq, D] and Lse [splits * B, H, padded Lq]; it is +inf for a query with no key,
    which makes all that query's weights zero in the backward pass.
    """
    blocks = padded(queries) // BLOCK_Q
    block, flat_head, image, head = locate(blocks, heads)
    split, flat_heads = tl.program_id(1), tl.num_programs(0) // blocks
    query = block * BLOCK_Q + tl.arange(0, BLOCK_Q)
    live = is_real(query_mask, image, query, queries)
    start, first_padded, stop = key_range(key_mask, image, keys, live, split, splits, BLOCK_K)

    q = load_rows(head_of(Q, q_strides, image, head), block * BLOCK_Q, queries, BLOCK_Q, HEAD_DIM, BLOCK_D)
    k_rows, v_rows = head_of(K, k_strides, image, head), head_of(V, v_strides, image, head)
    if pair_bits is not None:
        pair_bits += image * pair_strides[0] + head * pair_strides[1]
    if dropout_keys is not None:
        dropout_keys += flat_head * (padded(queries) + padded(keys))
        query_keys = tl.load(dropout_keys + query)

    scale = in_base_2(scale)
    highest = tl.full([BLOCK_Q], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    weighted = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    # One loop with a branch. If two loops shared the accumulator, ptxas would serialise their matrix instructions.
    for first in range(start, stop, BLOCK_K):
        key = tl.multiple_of(first, BLOCK_K) + tl.arange(0, BLOCK_K)
        k = load_rows(k_rows, first, keys, BLOCK_K, HEAD_DIM, BLOCK_D)
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        if pair_bits is not None:
            scores = hide_pairs(scores, pair_bits, query, queries, first, KEY_AXIS=1)
        if first >= first_padded:
            scores = tl.where(is_real(key_mask, image, key, keys)[None, :], scores, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1) * scale)
        shift = tl.where(new_highest == -float("inf"), 0.0, new_highest)
        weights = tl.exp2(scores * scale - shift[:, None])
        decay = tl.exp2(highest - shift)
        total = total * decay + tl.sum(weights, 1)
        highest = new_highest
        if dropout_keys is not None:
            key_keys = tl.load(dropout_keys + padded(queries) + key)
            weights = drop(weights, keep_mask(query_keys, key_keys, threshold), keep_scale)
        v = load_rows(v_rows, first, keys, BLOCK_K, HEAD_DIM, BLOCK_D)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision=PRECISION)

    live = live & (total != 0)
    total = tl.where(live, total, 1.0)
    out = tl.where(live[:, None], weighted * (keep_scale / total)[:, None], 0.0)
    out_rows = head_of(Out, out_strides, split * (flat_heads // heads) + image, head)
    store_rows(out_rows, block * BLOCK_Q, queries, out, HEAD_DIM)
    lse = tl.where(live, highest + tl.log2(total), float("inf"))
    tl.store(Lse + (split * flat_heads + flat_head) * padded(queries) + query, lse)


@triton.jit
def _load_part_lse(pointers: tl.tensor) -> tl.tensor:
    lse = tl.load(pointers)
    return tl.where(lse == float("inf"), -float("inf"), lse)


@triton.jit(do_not_specialize=["heads", "queries", "splits"])
def attention_merge(
    Parts: tl.tensor, part_strides: tl.tuple, PartLse: tl.tensor, Out: tl.tensor, out_strides: tl.tuple, Lse: tl.tensor,
    heads: tl.tensor, queries: tl.tensor, splits: tl.tensor, HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_Q: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up the splits of BLOCK_Q queries in a fixed order: by their softmax share, or plainly without PartLse."""
    blocks = padded(queries) // BLOCK_Q
    block, flat_head, image, head = locate(blocks, heads)
    flat_heads = tl.num_programs(0) // blocks
    position = flat_head * padded(queries) + block * BLOCK_Q + tl.arange(0, BLOCK_Q)
    if PartLse is not None:
        highest = tl.full([BLOCK_Q], -float("inf"), tl.float32)
        for split in range(splits):
            highest = tl.maximum(highest, _load_part_lse(PartLse + split * flat_heads * padded(queries) + position))
        shift = tl.where(highest == -float("inf"), 0.0, highest)

    total = tl.zeros([BLOCK_Q], tl.float32)
    out = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for split in range(splits):
        part_rows = head_of(Parts, part_strides, split * (flat_heads // heads) + image, head)
        part = load_rows(part_rows, block * BLOCK_Q, queries, BLOCK_Q, HEAD_DIM, BLOCK_D)
        if PartLse is not None:
            share = tl.exp2(_load_part_lse(PartLse + split * flat_heads * padded(queries) + position) - shift)
            total += share
            part *= share[:, None]
        out += part

    if PartLse is not None:
        out /= tl.where(total == 0, 1.0, total)[:, None]
        tl.store(Lse + position, tl.where(total == 0, float("inf"), highest + tl.log2(total)))
    store_rows(head_of(Out, out_strides, image, head), block * BLOCK_Q, queries, out, HEAD_DIM)

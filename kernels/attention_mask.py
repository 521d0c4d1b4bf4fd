"""`attn_mask` as bits: int32 [B or 1, H or 1, padded Lk / 32, padded Lq], in which a set bit hides a pair.

Bit `key % 32` of entry [key // 32, query] stands for that query and key. The attention kernels then test a pair in
one instruction, where a mask of bytes with unaligned rows costs them twenty.
"""

import triton
import triton.language as tl
from torch import Tensor

from .attention_tiles import locate, padded

_BLOCK_Q, _BLOCK_WORDS = 32, 4


@triton.jit(do_not_specialize=["heads", "queries"])
def attention_mask_bits(
    Mask: tl.tensor, strides: tl.tuple, Bits: tl.tensor, heads: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    BLOCK_Q: tl.constexpr, BLOCK_WORDS: tl.constexpr,
) -> None:  # fmt: skip
    """One program packs BLOCK_WORDS words for each of BLOCK_Q queries."""
    words = padded(keys) // 32
    query_blocks = padded(queries) // BLOCK_Q
    block, flat_head, image, head = locate(query_blocks * (words // BLOCK_WORDS), heads)
    query = block % query_blocks * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None]
    first_word = block // query_blocks * BLOCK_WORDS
    key = first_word * 32 + tl.arange(0, BLOCK_WORDS * 32)[None, :]
    Mask += image * strides[0] + head * strides[1] + query.to(tl.int64) * strides[2] + key.to(tl.int64) * strides[3]
    hidden = tl.load(Mask, (query < queries) & (key < keys), 0)
    bits = tl.where(hidden, 1 << (key % 32), 0)
    packed = tl.sum(tl.reshape(bits, [BLOCK_Q, BLOCK_WORDS, 32]), 2)
    word = first_word + tl.arange(0, BLOCK_WORDS)[None, :]
    tl.store(Bits + (flat_head * words + word) * padded(queries) + query, packed)


def pack(mask: Tensor, bits: Tensor) -> None:
    """Fills the bits of a boolean mask [B or 1, H or 1, Lq, Lk] with any strides."""
    programs = bits.numel() // (_BLOCK_Q * _BLOCK_WORDS)
    attention_mask_bits[(programs,)](
        mask, mask.stride(), bits, *mask.shape[1:], BLOCK_Q=_BLOCK_Q, BLOCK_WORDS=_BLOCK_WORDS
    )


@triton.jit
def hide_pairs(
    scores: tl.tensor, Bits: tl.tensor, query: tl.tensor, queries: tl.tensor, first_key: tl.tensor,
    KEY_AXIS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of one head's scores, with -inf for its hidden pairs. Its keys run along KEY_AXIS from `first_key`."""
    KEYS: tl.constexpr = scores.shape[KEY_AXIS]
    key = tl.expand_dims(tl.arange(0, KEYS), 1 - KEY_AXIS)
    Bits += tl.cast(first_key // 32, tl.int64) * padded(queries)
    words = tl.expand_dims(tl.load(Bits + query), KEY_AXIS)
    if KEYS < 32:
        words >>= first_key % 32
    for word in tl.static_range(1, KEYS // 32):
        later_words = tl.expand_dims(tl.load(Bits + word * padded(queries) + query), KEY_AXIS)
        words = tl.where(key >= word * 32, later_words, words)
    return tl.where(words & (1 << (key % 32)) == 0, scores, -float("inf"))

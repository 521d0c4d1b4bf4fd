"""Keeps each pair's least certain points by radix selection, which counts digits and sorts nothing."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdetr.reference.uncertain_points import Inputs

from .launching import contiguous
from .point_sampling import load_points, paired_row, sample, store_points
from .tiling import tiling

# A histogram of 32 bins has one for each thread of a warp.
_DIGIT_BITS = tl.constexpr(5)
_BINS = tl.constexpr(32)
_DIGITS = tl.constexpr(7)


@triton.jit
def _smallest(Keys: tl.tensor, candidates: tl.tensor, keep: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The largest of the `keep` smallest keys, and how many of them are equal to it."""
    prefix = tl.zeros([], tl.int32)
    for digit in range(_DIGITS):
        shift = (_DIGITS - 1 - digit) * _DIGIT_BITS
        counts = tl.zeros([_BINS], tl.int32)
        for first in range(0, candidates, BLOCK):
            index = first + tl.arange(0, BLOCK)
            leading = tl.load(Keys + index, index < candidates, -1) >> shift
            counts += tl.histogram(leading & (_BINS - 1), _BINS, mask=leading >> _DIGIT_BITS == prefix)
        is_kept_whole = tl.cumsum(counts, 0) < keep
        keep -= tl.sum(tl.where(is_kept_whole, counts, 0))
        prefix = prefix * _BINS + tl.sum(is_kept_whole.to(tl.int32))
    return prefix, keep


@triton.jit(
    do_not_specialize=["images", "queries", "height", "width", "pairs", "candidates", "extra", "keep"],
    do_not_specialize_on_alignment=["Masks", "Pairs", "Candidates", "Extra"],
)
def uncertain_points_kernel(
    Masks: tl.tensor, Pairs: tl.tensor, Candidates: tl.tensor, Extra: tl.tensor, Keys: tl.tensor, Points: tl.tensor,
    images: tl.tensor, queries: tl.tensor, height: tl.tensor, width: tl.tensor,
    pairs: tl.tensor, candidates: tl.tensor, extra: tl.tensor, keep: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes one pair. Its keys are the bits of |logit|, which as integers have the same order."""
    pair = tl.program_id(0).to(tl.int64)
    Masks += paired_row(Pairs, pair, pairs, images, queries) * height * width
    Candidates += pair * candidates * 2
    Extra += pair * extra * 2
    Keys += pair * candidates
    Points += pair * (keep + extra) * 2

    for first in range(0, candidates, BLOCK):
        index = first + tl.arange(0, BLOCK)
        inside = index < candidates
        x, y = load_points(Candidates, index, inside)
        certainty = tl.abs(sample(Masks, x, y, inside, height, width, False))
        tl.store(Keys + index, tl.where(certainty > 0, certainty, 0.0).to(tl.int32, bitcast=True), inside)
    tl.debug_barrier()  # a key may be read by another thread than wrote it
    threshold, ties_left = _smallest(Keys, candidates, keep, BLOCK)

    written = tl.zeros([], tl.int32)
    for first in range(0, candidates, BLOCK):
        index = first + tl.arange(0, BLOCK)
        inside = index < candidates
        keys = tl.load(Keys + index, inside, -1)
        is_tie = keys == threshold
        is_kept = (inside & (keys < threshold)) | (is_tie & (tl.cumsum(is_tie.to(tl.int32), 0) <= ties_left))
        x, y = load_points(Candidates, index, is_kept)
        store_points(Points, written + tl.cumsum(is_kept.to(tl.int32), 0) - 1, x, y, is_kept)
        written += tl.sum(is_kept.to(tl.int32))
        ties_left -= tl.sum(is_tie.to(tl.int32))

    for first in range(0, extra, BLOCK):
        index = first + tl.arange(0, BLOCK)
        x, y = load_points(Extra, index, index < extra)
        store_points(Points, keep + index, x, y, index < extra)


def forward(inputs: Inputs, points: Tensor) -> None:
    """Fills the points [P, keep + E, 2]."""
    pairs, candidates, _ = inputs.candidates.shape
    keys = points.new_empty(pairs, candidates, dtype=torch.int32)
    uncertain_points_kernel[(pairs,)](
        *contiguous(inputs.masks, inputs.pairs, inputs.candidates, inputs.extra), keys, points,
        *inputs.masks.shape, pairs, candidates, inputs.extra.shape[1], inputs.keep,
        **tiling("uncertain_points", points.device),
    )  # fmt: skip

"""The choice of the points on which a pair's mask loss is computed."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from fastdetr.cpu import point_masks as cpu
from fastdetr.ops.machinery.library import launched_by
from fastdetr.ops.machinery.masks import MASK2FORMER, Problem, check_masks, checked_pairs, checked_points
from fastdetr.ops.machinery.samples import Draw, Sample
from fastdetr.ops.machinery.validation import KERNEL_DTYPES
from fastdetr.ops.registry import Op
from fastdetr.reference import uncertain_points as reference
from fastdetr.reference.uncertain_points import Inputs


def uncertain_points(
    masks: Tensor, pairs: Tensor, candidates: Tensor, keep: int, extra: Tensor | None = None
) -> Tensor:
    """Keeps, for each pair, the candidate points at which its predicted logit is closest to zero.

    Among equals the earlier candidate is kept. A NaN logit counts as zero, so that it shows in the loss.

    Args:
        masks: Logits [B, Q, h, w].
        pairs: Integers [3, P], as in `mask_loss`, which is what reports a pair that is out of range.
        candidates: [P, N, 2]: (x, y), where a mask spans 0 to 1.
        keep: How many of the N to keep.
        extra: [P, E, 2], points to append.

    Returns:
        fp32 [P, keep + E, 2]: the kept candidates in their own order, and then the extra points.
    """
    check_masks(masks)
    pairs = checked_pairs(pairs, masks)
    candidates = checked_points("candidates", candidates, masks, sets=(pairs.shape[1],), fewest=0)
    extra = candidates[:, :0] if extra is None else extra
    extra = checked_points("extra points", extra, masks, sets=(pairs.shape[1],), fewest=0)
    if not 0 <= keep <= candidates.shape[1]:
        raise ValueError(f"cannot keep {keep} of {candidates.shape[1]} candidates")
    if keep == 0:
        return extra
    return OP(Inputs(masks.detach(), pairs, candidates, extra, keep))


@launched_by("uncertain_points", "fastdetr.kernels.uncertain_points.forward")
def _forward(inputs: Inputs) -> Tensor:
    pairs, extra, _ = inputs.extra.shape
    return inputs.candidates.new_empty(pairs, inputs.keep + extra, 2)


def _sample(draw: Draw, problem: Problem) -> Inputs:
    pairs = problem.pairs(draw)
    candidates = problem.point_sets(draw, pairs.shape[1], times=3)
    extra = problem.point_sets(draw, pairs.shape[1], times=0.25)
    return Inputs(problem.masks(draw), pairs, candidates, extra, keep=draw.length(problem.points * 3 // 4))


def _samples() -> Iterator[Sample]:
    for dtype in KERNEL_DTYPES:
        yield Sample("several blocks of candidates", partial(_sample, problem=Problem(dtype, capacity=2, points=700)))
    # More points than are kept lie off such a fine mask, and they all have the logit zero.
    yield Sample("ties", partial(_sample, problem=Problem(torch.float32, size=200, capacity=2, points=100)))
    yield Sample("Mask2Former", partial(_sample, problem=MASK2FORMER), large=True)


OP: Op[Inputs, Tensor] = Op(
    name="uncertain_points",
    reference=reference.uncertain_points,
    kernel=_forward,
    cpu=cpu.uncertain_points,
    samples=_samples,
)

"""PointRend's choice of the points where a mask is least sure (Kirillov et al., 2020)."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdetr.reference.point_sampling import SampleEach, paired_masks, sample_each


class Inputs(NamedTuple):
    masks: Tensor  # logits [B, Q, h, w]
    pairs: Tensor  # int64 [3, P]: the image, the query, and a target that is not used here
    candidates: Tensor  # fp32 [P, N, 2]
    extra: Tensor  # fp32 [P, E, 2]
    keep: int


def uncertain_points(inputs: Inputs) -> Tensor:
    """Returns [P, keep + E, 2]: the least certain candidates in their own order, and then the extra points."""
    least_certain = certainty(inputs).argsort(dim=1, stable=True)[:, : inputs.keep]
    kept = inputs.candidates.take_along_dim(least_certain.sort(1).values[..., None], 1)
    return torch.cat([kept, inputs.extra], 1)


def certainty(inputs: Inputs, sample_predictions: SampleEach = sample_each) -> Tensor:
    """Returns each candidate's |logit| [P, N]. NaN counts as zero, so that it is kept and shows in the loss."""
    logits = sample_predictions(paired_masks(inputs.masks, inputs.pairs), inputs.candidates)
    return logits.abs().nan_to_num(nan=0, posinf=torch.inf)

"""The point-sampled mask ops on a CPU. They read one predicted mask at a time, so that it stays in cache."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastdetr.reference import mask_cost as cost_reference
from fastdetr.reference import mask_loss as loss_reference
from fastdetr.reference import uncertain_points as points_reference
from fastdetr.reference.point_sampling import sample
from fastdetr.reference.precision import at_least_fp32


def mask_cost(inputs: cost_reference.Inputs) -> Tensor:
    """Gives the reference's result, from only the real targets."""
    images, queries = inputs.masks.shape[:2]
    points = inputs.points.expand(images, -1, -1)
    cost = at_least_fp32(inputs.masks.new_zeros(images, inputs.capacity, queries))
    for image, (start, end) in enumerate(itertools.pairwise(inputs.starts.tolist())):
        if start == end:
            continue
        own_points = points[image, None]
        logits = _sample_each(at_least_fp32(inputs.masks[image]), own_points)
        truth = sample(inputs.target_masks, torch.arange(start, end), own_points, inputs.nearest)
        cost[image, : end - start] = cost_reference.pair_cost(inputs, logits, truth.to(logits.dtype))
    return cost


def mask_loss(inputs: loss_reference.Inputs) -> Tensor:
    """Gives the reference's result."""
    return loss_reference.mask_loss(inputs, _sample_each)


def uncertain_points(inputs: points_reference.Inputs) -> Tensor:
    """Gives the reference's result, by NumPy's vectorised selection in place of a sort."""
    chosen = np.empty((len(inputs.candidates), inputs.keep), dtype=np.int64)
    for pair, certainty in enumerate(points_reference.certainty(inputs, _sample_each).numpy()):
        threshold = np.partition(certainty, inputs.keep - 1)[inputs.keep - 1]
        is_kept = certainty < threshold
        ties = np.flatnonzero(certainty == threshold)
        is_kept[ties[: inputs.keep - np.count_nonzero(is_kept)]] = True
        chosen[pair] = np.flatnonzero(is_kept)
    kept = inputs.candidates.gather(1, torch.from_numpy(chosen)[..., None].expand(-1, -1, 2))
    return torch.cat([kept, inputs.extra], 1)


def _sample_each(masks: Tensor, points: Tensor) -> Tensor:
    grid = (2 * points.to(masks.dtype) - 1)[:, None].expand(len(masks), -1, -1, -1)
    return F.grid_sample(masks[:, None], grid, align_corners=False).flatten(1)

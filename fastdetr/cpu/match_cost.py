"""The matching cost on a CPU: only the real targets, a few at a time, so that the temporaries stay in cache."""

import torch
from torch import Tensor

from fastdetr.reference.match_cost import Inputs, pair_cost
from fastdetr.reference.precision import at_least_fp32

_PAIRS_THAT_FIT_IN_CACHE = 1 << 16


def match_cost(inputs: Inputs) -> Tensor:
    """Gives the reference's result, for targets that are known to be valid."""
    layers, images, queries, _ = inputs.logits.shape
    capacity = inputs.labels.shape[1]
    scores = at_least_fp32(inputs.logits)
    if not inputs.focal:
        scores = scores.softmax(-1)
    # With the coordinate outermost in memory, every operation runs over dense rows of queries.
    predicted = at_least_fp32(inputs.coords).movedim(3, 0).contiguous()
    cost = scores.new_zeros(layers, images, capacity, queries)

    real_targets = (torch.arange(capacity) < inputs.counts[:, None]).nonzero()
    step = max(1, _PAIRS_THAT_FIT_IN_CACHE // max(1, layers * queries))
    for some_targets in real_targets.split(step):
        image, slot = some_targets.unbind(1)
        label_scores = scores.transpose(2, 3)[:, image, inputs.labels[image, slot]]
        own_predicted = predicted.index_select(2, image).movedim(0, 3)
        truth = inputs.target_coords[image, slot, None]
        cost.flatten(1, 2).index_copy_(
            1, image * capacity + slot, pair_cost(inputs, label_scores, own_predicted, truth)
        )
    return cost

"""Values without a gradient that some repositories log beside their losses."""

import torch
from torch import Tensor

from fastdetr.losses.scored import ScoredStack


def last_class_cardinality_error(stack: ScoredStack) -> Tensor:
    """Returns each layer's cardinality error [L], where a query counts as an object unless its last logit is highest.

    Deformable DETR and DINO kept this rule from DETR, though they have no no-object class.
    """
    logits = stack.logits.detach()
    if logits.shape[3] == 1:
        return stack.pairs.targets.counts.float().mean().expand(len(logits))
    objects = (logits[..., :-1].amax(3) >= logits[..., -1]).sum(2, dtype=torch.float32)
    return (objects - stack.pairs.targets.counts).abs().mean(1)


def centre_and_size_l1(stack: ScoredStack) -> Tensor:
    """Returns the two halves of each layer's L1 loss as [2, L]: that of the centres, and that of the sizes."""
    slots = stack.pairs.slots(stack.coords.shape[2])
    distances = (slots.rows(stack.coords.detach()) - slots.truth).abs() * slots.matched[..., None]
    return distances.unflatten(3, (2, 2)).sum((1, 2, 4)).T / stack.pairs.num_boxes

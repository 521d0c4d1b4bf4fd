"""Launches the C++ matching cost, in csrc/match_cost."""

import torch
from torch import Tensor

from fastdetr.reference.match_cost import Inputs
from fastdetr.runtime.installation import cpu_instruction_set


def forward(inputs: Inputs, cost: Tensor) -> None:
    """Fills the fp32 costs [L, B, T, Q]."""
    from fastdetr import _native

    predictions = [inputs.logits.float().contiguous(), inputs.coords.float().contiguous()]
    targets = [inputs.labels.contiguous(), inputs.target_coords.contiguous(), inputs.counts.contiguous()]
    _native.match_cost(
        addresses=[tensor.data_ptr() for tensor in (*predictions, *targets, cost)],
        sizes=[*inputs.logits.shape, inputs.labels.shape[1]],
        focal=inputs.focal,
        cost_class=inputs.cost_class,
        cost_l1=inputs.cost_l1,
        cost_giou=inputs.cost_giou,
        alpha=inputs.alpha,
        gamma=inputs.gamma,
        iou_eps=inputs.iou_eps,
        threads=torch.get_num_threads(),
        instruction_set=cpu_instruction_set(),
    )

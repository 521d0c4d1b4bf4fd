"""Many convolutions' weights, each scaled by output channel, cast and laid out, in one flat tensor."""

from typing import NamedTuple

import torch
from torch import Tensor


class Inputs(NamedTuple):
    scale: Tensor  # the factor of each output channel of each weight, in one vector
    weights: list[Tensor]  # each [N, C, h, w]
    dtype: torch.dtype  # of the result
    channels_last: bool  # whether the result holds each weight as [N, h, w, C] or as [N, C, h, w]


def fold_weights(inputs: Inputs) -> Tensor:
    """Returns the scaled weights' entries, one weight after another."""
    scales = inputs.scale.split([len(weight) for weight in inputs.weights])
    entries = []
    for weight, scale in zip(inputs.weights, scales, strict=True):
        scaled = weight * scale[:, None, None, None]
        if inputs.channels_last:
            scaled = scaled.permute(0, 2, 3, 1)
        entries.append(scaled.flatten())
    return torch.cat(entries).to(inputs.dtype)

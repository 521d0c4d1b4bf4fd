"""The end of a post-norm transformer's residual branch."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from fastdetr.reference.dropout import dropout


class Inputs(NamedTuple):
    branch: Tensor  # [..., N]
    residual: Tensor  # [..., N]
    weight: Tensor  # [N]
    bias: Tensor  # [N]
    dropout_keys: Tensor | None
    dropout_p: float
    eps: float


def add_layer_norm(inputs: Inputs) -> Tensor:
    """Returns LayerNorm(residual + dropout(branch)) in the dtype of the weight."""
    weight = inputs.weight
    total = inputs.residual + dropout(inputs.branch, inputs.dropout_keys, inputs.dropout_p)
    normalised = F.layer_norm(total.to(weight.dtype), weight.shape, weight, inputs.bias, inputs.eps)
    return normalised.to(weight.dtype)  # autocast may have widened it

"""The dtype that sums, costs and losses are computed in."""

import torch
from torch import Tensor


def at_least_fp32(tensor: Tensor) -> Tensor:
    """Widens fp16 and bf16 to fp32, and leaves fp32 and fp64 as they are."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))

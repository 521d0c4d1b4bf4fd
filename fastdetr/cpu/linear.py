"""Linear layers on a CPU."""

import torch.nn.functional as F
from torch import Tensor

from fastdetr.cpu.onednn import prefers_onednn

_PRODUCTS_WORTH_ONEDNN = 1 << 24


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.linear on any device, for inputs [..., N], a weight [M, N] and a bias [M].

    A large one on the CPU runs as a 1x1 convolution, which PyTorch gives to oneDNN rather than to MKL. That uses
    AVX-512 on every vendor's processors, and is twice as fast on AMD's.
    """
    if not prefers_onednn(inputs) or inputs.numel() * weight.shape[0] < _PRODUCTS_WORTH_ONEDNN:
        return F.linear(inputs, weight, bias)
    pixels = inputs.reshape(1, 1, -1, inputs.shape[-1]).permute(0, 3, 1, 2)
    outputs = F.conv2d(pixels, weight[..., None, None], bias)
    return outputs.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)

"""3x3 convolution + bias + ReLU on a CPU with a quarter of the products; see csrc/convolution/winograd.h."""

import torch
from torch import Tensor, nn

from fastdetr.runtime.installation import cpu_instruction_set

_PANEL = 64  # features whose filters lie together
_PLACES = 36  # in a 6x6 patch
_FEWEST_PIXELS = 256  # below this, reading filters of four times the size can cost more than the products save


def pays(conv: nn.Conv2d, x: Tensor) -> bool:
    """Whether `convolve` can compute this layer on the maps [B, C, H, W], and is faster than oneDNN."""
    is_dense_3x3 = conv.kernel_size == (3, 3) and conv.dilation == (1, 1) and conv.groups == 1
    keeps_size = conv.stride == (1, 1) and conv.padding == (1, 1)
    fills_panels = conv.in_channels % _PANEL == 0 and conv.out_channels % _PANEL == 0
    is_large = x.shape[2] * x.shape[3] >= _FEWEST_PIXELS
    return is_dense_3x3 and keeps_size and fills_panels and is_large and cpu_instruction_set() in ("avx2", "avx512")


def mixed_filters(weight: Tensor) -> Tensor:
    """Turns a weight [N, C, 3, 3] into the filters [N / 64, 36, C, 64] that `convolve` takes."""
    from fastdetr import _native

    features, channels = weight.shape[:2]
    taps = weight.float().permute(2, 3, 1, 0).contiguous()
    filters = taps.new_empty(features // _PANEL, _PLACES, channels, _PANEL)
    _native.mix_winograd_filters(taps.data_ptr(), filters.data_ptr(), channels, features, torch.get_num_threads())
    return filters


def convolve(x: Tensor, filters: Tensor, bias: Tensor) -> Tensor:
    """Returns relu(conv(x) + bias) for fp32 [B, C, H, W], as [B, N, H, W] in channels-last memory."""
    from fastdetr import _native

    if x.shape[1] != filters.shape[2]:
        raise ValueError(f"the convolution takes {filters.shape[2]} channels, got {x.shape[1]}")
    pixels = x.permute(0, 2, 3, 1).contiguous()
    bias = bias.float().contiguous()
    out = pixels.new_empty(*pixels.shape[:3], len(filters) * _PANEL)
    addresses = [tensor.data_ptr() for tensor in (pixels, filters, bias, out)]
    _native.winograd_convolve(addresses, [*pixels.shape, out.shape[3]], torch.get_num_threads(), cpu_instruction_set())
    return out.permute(0, 3, 1, 2)

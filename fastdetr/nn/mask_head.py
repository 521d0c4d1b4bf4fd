"""DETR's mask head. It runs on one image's cropped features, since GroupNorm would see padding."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_GROUPS = 8
_ATTENTION_GAIN = 10_000
_BACKGROUND_LOGIT = -2


class AttentionMaps(nn.Module):
    """Where each query looks, per head, with one softmax over heads and pixels together."""

    def __init__(self, hidden_dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_linear, self.k_linear = nn.Linear(hidden_dim, hidden_dim), nn.Linear(hidden_dim, hidden_dim)
        for layer in (self.q_linear, self.k_linear):
            nn.init.xavier_uniform_(layer.weight, gain=2)
            nn.init.zeros_(layer.bias)

    def forward(self, queries: Tensor, memory: Tensor, hidden: Tensor | None) -> Tensor:
        """[N, D], [D, H, W] and [H, W] to [N, heads, H, W]."""
        q = self.q_linear(queries).unflatten(1, (self.heads, -1))
        k = self.k_linear(memory.permute(1, 2, 0)).unflatten(2, (self.heads, -1))
        scores = torch.einsum("nad,hwad->nahw", q * q.shape[2] ** -0.5, k)
        if hidden is not None:
            scores = scores.masked_fill(hidden, -torch.inf)
        return scores.flatten(1).softmax(1).view(scores.shape)


class MaskHead(nn.Module):
    def __init__(self, hidden_dim: int, heads: int, lateral_channels: Sequence[int]) -> None:
        """`lateral_channels` are those of layer3, layer2 and layer1."""
        super().__init__()
        widths = [hidden_dim + heads] * 2 + [hidden_dim // share for share in (2, 4, 8, 16)]
        if any(width % _GROUPS for width in widths):
            raise ValueError(
                f"the mask head needs hidden_dim and nheads to be multiples of 128 and 8, got {hidden_dim} and {heads}"
            )
        for step in range(1, 6):
            self.add_module(f"lay{step}", nn.Conv2d(widths[step - 1], widths[step], 3, padding=1))
            self.add_module(f"gn{step}", nn.GroupNorm(_GROUPS, widths[step]))
        self.out_lay = nn.Conv2d(widths[5], 1, 3, padding=1)
        for step, channels in enumerate(lateral_channels, 1):
            self.add_module(f"adapter{step}", nn.Conv2d(channels, widths[step + 1], 1))
        for module in self.modules():
            if isinstance(module, nn.Conv2d) and module.bias is not None:
                nn.init.kaiming_uniform_(module.weight, a=1)
                nn.init.zeros_(module.bias)
        # The attention maps sum to 1 over thousands of entries. At the usual scale they would vanish beside
        # the image's features, and a short run would learn one mask for all queries.
        self.get_parameter("lay1.weight").data[:, hidden_dim:] *= _ATTENTION_GAIN
        # Starting near "background" keeps the first steps from silencing the last ReLUs to get there.
        self.out_lay.weight.data *= 0.1
        self.get_parameter("out_lay.bias").data.fill_(_BACKGROUND_LOGIT)

    def forward(self, projected: Tensor, attention_maps: Tensor, laterals: Sequence[Tensor]) -> Tensor:
        """One image's maps, each [1, C, H, W], and its queries' attention maps, to logits [N, H/4, W/4]."""
        parts: Any = dict(self.named_children())
        image_weight, query_weight = parts["lay1"].weight.split([projected.shape[1], attention_maps.shape[1]], 1)
        # The image's part of the first convolution is the same for every query.
        shared = F.conv2d(projected, image_weight, parts["lay1"].bias, padding=1)
        x = F.conv2d(attention_maps.contiguous(memory_format=torch.channels_last), query_weight, padding=1).add_(shared)
        x = parts["gn2"](parts["lay2"](parts["gn1"](x).relu_())).relu_()
        for step, lateral in enumerate(laterals, 1):
            x = F.interpolate(x, lateral.shape[2:]).add_(parts[f"adapter{step}"](lateral))
            x = parts[f"gn{step + 2}"](parts[f"lay{step + 2}"](x)).relu_()
        return self.out_lay(x)[:, 0]


def masks_of(outputs: Mapping[str, Any], image: int, queries: Tensor, sizes: Sequence[Sequence[int]]) -> Tensor:
    """Some queries' mask logits for one image, without padding. `sizes` are all the images' own.

    They come from `pred_masks`, or are computed now by the `mask_source` that stands in for it.
    """
    if "mask_source" in outputs:
        return outputs["mask_source"](image, queries)
    if "pred_masks" not in outputs:
        raise ValueError("the outputs have no pred_masks; build the model with masks=True")
    masks = outputs["pred_masks"][image]
    if "mask_sizes" in outputs:
        height, width = outputs["mask_sizes"][image]
    else:  # another model's outputs, padded to the largest image
        height, width = (
            -(-sizes[image][axis] * masks.shape[1 + axis] // max(size[axis] for size in sizes)) for axis in (0, 1)
        )
    return masks[queries, :height, :width]

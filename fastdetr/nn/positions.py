"""Position encodings, [B or 1, D, H, W] for a feature map."""

import math

import torch
from torch import Tensor, nn

from fastdetr.structures.nested import NestedTensor, enclosing_sizes

LEARNED_POSITIONS = 50


class SinePositions(nn.Module):
    """Sines and cosines of each pixel's row and column, as fractions of its own image's size."""

    def __init__(self, hidden_dim: int) -> None:
        super().__init__()
        self.features_per_axis = hidden_dim // 2

    def forward(self, features: NestedTensor) -> Tensor:
        """Returns [B, D, H, W], or [1, D, H, W] if there is no padding mask."""
        grid, mask = features.decompose()
        real = grid.new_ones(1, *grid.shape[2:], dtype=torch.float32) if mask is None else (~mask).float()
        rows = real.cumsum(1)
        columns = real.cumsum(2)
        y = rows / (rows[:, -1:] + 1e-6)
        x = columns / (columns[:, :, -1:] + 1e-6)
        angles = torch.stack([y, x], -1) * (2 * math.pi)
        steps = torch.arange(0, self.features_per_axis, 2, device=grid.device, dtype=torch.float32)
        phases = angles[..., None] / 10000 ** (steps / self.features_per_axis)
        return torch.stack([phases.sin(), phases.cos()], -1).flatten(3).permute(0, 3, 1, 2)


class LearnedPositions(nn.Module):
    """A learned vector for each row and column of the feature map."""

    def __init__(self, hidden_dim: int) -> None:
        super().__init__()
        self.row_embed = nn.Embedding(LEARNED_POSITIONS, hidden_dim // 2)
        self.col_embed = nn.Embedding(LEARNED_POSITIONS, hidden_dim // 2)
        nn.init.uniform_(self.row_embed.weight)
        nn.init.uniform_(self.col_embed.weight)

    def forward(self, features: NestedTensor) -> Tensor:
        """Returns [1, D, H, W]. Raises ValueError for an image that is larger than the table."""
        height, width = features.tensors.shape[2:]
        if max(height, width) > LEARNED_POSITIONS:
            self._check_only_padding_is_beyond(features)
        device = features.tensors.device
        rows = self.row_embed(torch.arange(height, device=device).clamp(max=LEARNED_POSITIONS - 1))
        columns = self.col_embed(torch.arange(width, device=device).clamp(max=LEARNED_POSITIONS - 1))
        grid = torch.cat([columns.expand(height, -1, -1), rows[:, None].expand(-1, width, -1)], -1)
        return grid.permute(2, 0, 1)[None]

    @staticmethod
    def _check_only_padding_is_beyond(features: NestedTensor) -> None:
        size = tuple(features.tensors.shape[2:])
        if features.mask is None or int(enclosing_sizes(features.mask).max()) > LEARNED_POSITIONS:
            limit = f"{LEARNED_POSITIONS} x {LEARNED_POSITIONS}"
            raise ValueError(f"learned positions cover {limit} features, and the image has {size}; use smaller images")

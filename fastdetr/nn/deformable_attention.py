"""Deformable DETR's attention module."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from fastdetr import ops
from fastdetr.nn.level_shapes import level_shapes
from fastdetr.nn.stock import apply_linear
from fastdetr.ops.deformable_attention import Shapes
from fastdetr.runtime.backends import on_host


class Projections(Protocol):
    """The layers of a deformable attention module, which have these names in every library."""

    sampling_offsets: nn.Linear
    attention_weights: nn.Linear
    value_proj: nn.Linear
    output_proj: nn.Linear


class Attended(NamedTuple):
    """What a deformable attention module computes."""

    output: Tensor  # [B, Q, N]
    logits: Tensor  # [B, Q, M, P]


class MSDeformAttn(nn.Module):
    """Multi-scale deformable attention, with the arguments, initialisation and state dict of Deformable DETR's.

    Args:
        d_model: The width of queries and values.
        n_levels: The number of feature levels.
        n_heads: The number of heads, which must divide `d_model`.
        n_points: How many points each head samples on each level.
    """

    def __init__(self, d_model: int = 256, n_levels: int = 4, n_heads: int = 8, n_points: int = 4) -> None:
        super().__init__()
        if min(d_model, n_levels, n_heads, n_points) < 1:
            raise ValueError(f"all sizes must be positive, got {(d_model, n_levels, n_heads, n_points)}")
        if d_model % n_heads != 0:
            raise ValueError(f"d_model must be divisible by n_heads, got {d_model} and {n_heads}")
        self.d_model = d_model
        self.n_levels = n_levels
        self.n_heads = n_heads
        self.n_points = n_points
        self.sampling_offsets = nn.Linear(d_model, n_heads * n_levels * n_points * 2)
        self.attention_weights = nn.Linear(d_model, n_heads * n_levels * n_points)
        self.value_proj = nn.Linear(d_model, d_model)
        self.output_proj = nn.Linear(d_model, d_model)
        self._reset_parameters()

    @torch.no_grad()
    def _reset_parameters(self) -> None:
        """Each head starts out looking its own way, at 1, 2, ... pixels, with equal weights.

        Deformable DETR's transformer calls this by name.
        """
        angles = torch.arange(self.n_heads, dtype=torch.float32) * (2 * math.pi / self.n_heads)
        directions = torch.stack([angles.cos(), angles.sin()], dim=-1)
        directions /= directions.abs().amax(-1, keepdim=True)
        distances = torch.arange(1, self.n_points + 1)
        offsets = self.sampling_offsets.bias.view(self.n_heads, self.n_levels, self.n_points, 2)
        offsets.copy_(directions[:, None, None, :] * distances[:, None])
        self.sampling_offsets.weight.zero_()
        self.attention_weights.weight.zero_()
        self.attention_weights.bias.zero_()
        for projection in (self.value_proj, self.output_proj):
            nn.init.xavier_uniform_(projection.weight)
            projection.bias.zero_()

    def forward(
        self,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: Tensor | Shapes,
        input_level_start_index: Tensor | Sequence[int] | None = None,
        input_padding_mask: Tensor | None = None,
    ) -> Tensor:
        """Attends from each query to a few points around its reference.

        Args:
            query: [B, Q, d_model].
            reference_points: [B, Q, n_levels or 1, 2] points, or [B, Q, n_levels or 1, 4] boxes, from 0 to 1.
            input_flatten: [B, S, d_model], the levels one after another.
            input_spatial_shapes: Each level's (height, width). Python integers spare a GPU the wait that an
                [n_levels, 2] tensor costs once, and can be compiled and exported.
            input_level_start_index: Each level's first pixel. It follows from the shapes, and may be left out.
            input_padding_mask: Boolean [B, S], True for padding.

        Returns:
            [B, Q, d_model].
        """
        shapes = level_shapes(input_spatial_shapes, input_level_start_index)
        counts = [self.n_points] * self.n_levels
        given = query, reference_points, input_flatten, input_padding_mask
        return attend(self, *given, shapes=shapes, heads=self.n_heads, points_per_level=counts).output


def attend(
    module: Projections,
    query: Tensor,
    references: Tensor,
    levels: Tensor,
    padding: Tensor | None,
    *,
    shapes: Shapes,
    heads: int,
    points_per_level: Sequence[int],
) -> Attended:
    """Runs the attention with a module's layers, ours or a host's. `MSDeformAttn.forward` gives the shapes."""
    if len(shapes) != len(points_per_level):
        raise ValueError(f"the module has {len(points_per_level)} levels, but the shapes are {shapes}")
    value = project_value(module, levels, padding).unflatten(2, (heads, -1))
    offsets, logits = offsets_and_logits(module, query, heads)
    output = ops.deformable_attention_from_offsets(
        value, shapes, references, offsets, logits, points_per_level=points_per_level
    )
    return Attended(apply_linear(module.output_proj, output), logits)


def with_positions(tokens: Tensor, positions: Tensor | None) -> Tensor:
    """Adds the position embeddings, if there are any."""
    return tokens if positions is None else tokens + positions


def offsets_and_logits(module: Projections, query: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """Returns the offsets [B, Q, M, P, 2] and the logits [B, Q, M, P] that a module predicts from `query` [B, Q, N]."""
    offsets = apply_linear(module.sampling_offsets, query)
    logits = apply_linear(module.attention_weights, query)
    return offsets.unflatten(2, (heads, -1, 2)), logits.unflatten(2, (heads, -1))


def project_value(module: Projections, levels: Tensor, padding: Tensor | None) -> Tensor:
    """Returns the value of `levels` [B, S, N], which is zero where the boolean `padding` [B, S] is True."""
    value = apply_linear(module.value_proj, levels)
    if padding is None:
        return value
    if on_host(padding) and not torch.jit.is_tracing() and not padding.any():
        return value
    return value.masked_fill(padding[..., None], 0)

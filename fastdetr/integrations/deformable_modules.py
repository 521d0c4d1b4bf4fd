"""Replaces a known deformable attention module whole, so that its softmax and offset arithmetic run in the kernel.

A call that cannot be fused runs the host's code, still over our op. The modules of the RT-DETR, D-FINE, DEIM and
ultralytics repositories always do that: they have few queries and wait for nothing, so there is little more to gain.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fastdetr.integrations import deformable_transformers
from fastdetr.integrations.deformable_sampling import OverOurSampling
from fastdetr.integrations.machinery.known_code import KnownCode
from fastdetr.integrations.machinery.replacement import Replacement, Replacer, mixin_for
from fastdetr.integrations.machinery.swapping import mix_in
from fastdetr.nn.deformable_attention import attend, with_positions
from fastdetr.nn.level_shapes import level_shapes
from fastdetr.ops.deformable_attention import Shapes


class OriginalAttention(Replacement, OverOurSampling):
    """`MSDeformAttn` of Deformable-DETR, DINO, Mask2Former and MaskDINO."""

    known = KnownCode("deformable/original module")

    def fused_forward(
        self: Any,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: Tensor,
        input_level_start_index: Tensor,
        input_padding_mask: Tensor | None = None,
        input_spatial_shapes_hw: Shapes | None = None,
    ) -> Tensor:
        """Returns [B, Q, N]. Only rfdetr gives the shapes as integers too."""
        shapes = level_shapes(input_spatial_shapes_hw or input_spatial_shapes, input_level_start_index)
        counts = [self.n_points] * self.n_levels
        given = query, reference_points, input_flatten, input_padding_mask
        return attend(self, *given, shapes=shapes, heads=self.n_heads, points_per_level=counts).output


class RFDETRAttention(OriginalAttention):
    """`MSDeformAttn` of the rfdetr package."""

    known = KnownCode("deformable/rfdetr module")

    def cannot_fuse(self: Any, *arguments: Any, **options: Any) -> str | None:
        """A replaced `grid_sample` counts as an edit already."""
        return "it is in export mode" if self._export else None


class GroundingDINOAttention(Replacement, OverOurSampling):
    """`MultiScaleDeformableAttention` of the GroundingDINO repository."""

    known = KnownCode("deformable/GroundingDINO module")

    def fused_forward(
        self: Any,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        query_pos: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        reference_points: Any = None,
        spatial_shapes: Any = None,
        level_start_index: Tensor | None = None,
        **unused: Any,
    ) -> Tensor:
        """Returns [B, Q, N], or [Q, B, N] without `batch_first`."""
        if value is None:
            value = query
        query = with_positions(query, query_pos)
        if not self.batch_first:
            query = query.transpose(0, 1)
            value = value.transpose(0, 1)
        shapes = level_shapes(spatial_shapes, level_start_index)
        counts = [self.num_points] * self.num_levels
        given = query, reference_points, value, key_padding_mask
        output = attend(self, *given, shapes=shapes, heads=self.num_heads, points_per_level=counts).output
        return output if self.batch_first else output.transpose(0, 1)


class MMCVAttention(GroundingDINOAttention):
    """`mmcv.ops.MultiScaleDeformableAttention`, which also has the dropout and the residual sum."""

    known = KnownCode("deformable/mmcv module")

    def cannot_fuse(self, *arguments: Any, **options: Any) -> str | None:
        """mmcv's decorator renames this argument."""
        return "it was given the deprecated argument `residual`" if "residual" in options else None

    def fused_forward(  # type: ignore[override]
        self: Any,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        identity: Tensor | None = None,
        *arguments: Any,
        **options: Any,
    ) -> Tensor:
        """Returns `identity`, by default the query, plus what the attention gives."""
        output = GroundingDINOAttention.fused_forward(self, query, key, value, *arguments, **options)
        return self.dropout(output) + (query if identity is None else identity)


def replace_whole(module: nn.Module, mixins: Sequence[type[Replacement]]) -> None:
    """Mixes in the one of `mixins` whose host the module is, or raises CannotPatch."""
    mix_in(module, mixin_for(module, mixins, deformable_transformers.try_out))


_MIXINS = (*deformable_transformers.MIXINS, OriginalAttention, RFDETRAttention, GroundingDINOAttention, MMCVAttention)


def replace_module(module: nn.Module) -> str | None:
    """For a module that predicts sampling offsets, but for those that only ever get our op beneath them."""
    keeps_own_code = type(module).__name__ == "MSDeformableAttention" or "ultralytics" in type(module).__module__
    if not hasattr(module, "sampling_offsets") or keeps_own_code:
        return None
    replace_whole(module, _MIXINS)
    return "fused deformable attention"


REPLACERS: list[Replacer] = [Replacer("attention", replace_module)]

"""Replaces a known deformable attention module whole, so that its softmax and offset arithmetic run in the kernel.

A call that cannot be fused runs the host's code, still over our op. The modules of the RT-DETR, D-FINE, DEIM and
ultralytics repositories always do that: they have few queries and wait for nothing, so there is little more to gain.
"""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastdetr import ops
from fastdetr.integrations.deformable_sampling import (
    SAMPLINGS,
    OverOurCore,
    OverOurSampling,
    SamplingChild,
    has_transformers_core,
)
from fastdetr.integrations.machinery.known_code import KnownCode, require_one
from fastdetr.integrations.machinery.replacement import Replacement, Replacer
from fastdetr.integrations.machinery.swapping import CannotPatch, mix_in, trial_copy
from fastdetr.nn.attention import LazyWeights
from fastdetr.nn.deformable_attention import attend, offsets_and_logits, project_value
from fastdetr.nn.level_shapes import level_shapes
from fastdetr.nn.stock import apply_linear, has_hooks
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


class TransformersReplacement(Replacement):
    """transformers' models agree on their first two arguments, and on the names but not the order of the others."""

    def cannot_fuse(self, *arguments: Any, **options: Any) -> str | None:
        """Says why this call must run the host's code, or returns None."""
        return "it was given more than two arguments by position" if len(arguments) > 2 else None


class TransformersAttention(TransformersReplacement, OverOurSampling):
    """The module of transformers' Deformable DETR, Grounding DINO, RT-DETR, LW-DETR and their copies."""

    known = KnownCode("deformable/transformers module")

    def cannot_fuse(self: Any, *arguments: Any, **options: Any) -> str | None:
        """The child that samples is bypassed."""
        child = self.attn
        is_ours = isinstance(child, SamplingChild) and type(child).forward is SamplingChild.forward
        if not is_ours or has_hooks(child) or "forward" in child.__dict__ or child.known.later_edit(child):
            return "its attn is edited or has a hook"
        return super().cannot_fuse(*arguments, **options)

    def padding_of(self, attention_mask: Tensor) -> Tensor:
        """Returns boolean [B, S], True for padding."""
        return ~attention_mask

    def fused_forward(
        self: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *,
        encoder_hidden_states: Tensor,
        reference_points: Tensor,
        spatial_shapes_list: Shapes,
        position_embeddings: Tensor | None = None,
        output_attentions: bool = False,
        **unused: Any,
    ) -> tuple[Tensor, Tensor]:
        """Returns the output [B, Q, N] and the weights [B, Q, M, L, P / L]."""
        query = with_positions(hidden_states, position_embeddings)
        padding = None if attention_mask is None else self.padding_of(attention_mask)
        shapes = level_shapes(spatial_shapes_list)
        counts = [self.n_points] * self.n_levels
        given = query, reference_points, encoder_hidden_states, padding
        output, logits = attend(self, *given, shapes=shapes, heads=self.n_heads, points_per_level=counts)
        return output, _weights(self, logits, (self.n_levels, self.n_points), output_attentions)


class PixelDecoderAttention(TransformersAttention):
    """The module of transformers' Mask2Former and OneFormer. It has no child, and the opposite mask."""

    known = KnownCode("deformable/transformers pixel decoder module")
    cannot_fuse = TransformersReplacement.cannot_fuse

    def padding_of(self, attention_mask: Tensor) -> Tensor:
        """Returns boolean [B, S], True for padding."""
        return attention_mask


class _BoxAttention(TransformersReplacement):
    """What transformers' RT-DETRv2 and D-FINE share: one box for all levels, and a stored scale for each point."""

    def cannot_fuse(self, *arguments: Any, **options: Any) -> str | None:
        if "reference_points" in options and options["reference_points"].shape[2:] != (1, 4):
            return "its references are not one box for each query"
        return super().cannot_fuse(*arguments, **options)

    def sample_in_boxes(
        self: Any,
        query: Tensor,
        boxes: Tensor,
        value: Tensor,
        shapes: Shapes,
        counts: Sequence[int],
        scales: Tensor,
        method: str,
    ) -> tuple[Tensor, Tensor]:
        offsets, logits = offsets_and_logits(self, query, self.n_heads)
        output = ops.deformable_attention_from_offsets(
            value.unflatten(2, (self.n_heads, -1)),
            level_shapes(shapes),
            boxes,
            offsets,
            logits,
            points_per_level=counts,
            sampling=SAMPLINGS[method],
            offset_scale=self.offset_scale,
            point_scales=scales,
        )
        return output, _weights(self, logits, (-1,), wanted=False)


class RTDETRv2Attention(_BoxAttention, OverOurSampling):
    """The module of transformers' RT-DETRv2."""

    known = KnownCode("deformable/transformers RT-DETRv2 module")

    def fused_forward(
        self: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *,
        encoder_hidden_states: Tensor,
        reference_points: Tensor,
        spatial_shapes_list: Shapes,
        position_embeddings: Tensor | None = None,
        **unused: Any,
    ) -> tuple[Tensor, Tensor]:
        """Returns the output [B, Q, N] and the weights [B, Q, M, P]."""
        query = with_positions(hidden_states, position_embeddings)
        value = project_value(self, encoder_hidden_states, None if attention_mask is None else ~attention_mask)
        settings = self.n_points_list, self.n_points_scale, self.method
        output, weights = self.sample_in_boxes(query, reference_points, value, spatial_shapes_list, *settings)
        return apply_linear(self.output_proj, output), weights


class DFINEAttention(_BoxAttention, OverOurCore):
    """The module of transformers' D-FINE and DEIMv2, which has no projections."""

    known = KnownCode("deformable/transformers D-FINE module")

    def cannot_fuse(
        self: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, *arguments: Any, **options: Any
    ) -> str | None:
        """The function in its attribute is bypassed."""
        if not has_transformers_core(self):
            return "its ms_deformable_attn_core is edited"
        if attention_mask is not None:
            return "it was given a mask"
        return _BoxAttention.cannot_fuse(self, hidden_states, attention_mask, *arguments, **options)

    def fused_forward(
        self: Any,
        hidden_states: Tensor,
        attention_mask: None = None,
        *,
        encoder_hidden_states: Tensor,
        reference_points: Tensor,
        spatial_shapes_list: Shapes,
        **unused: Any,
    ) -> tuple[Tensor, Tensor]:
        """Returns the output [B, Q, N] and the weights [B, Q, M, P]."""
        settings = self.num_points_list, self.num_points_scale, self.decoder_method
        given = hidden_states, reference_points, encoder_hidden_states, spatial_shapes_list
        return self.sample_in_boxes(*given, *settings)


def with_positions(tokens: Tensor, positions: Tensor | None) -> Tensor:
    """Adds the position embeddings, if there are any."""
    return tokens if positions is None else tokens + positions


def _weights(module: nn.Module, logits: Tensor, last_sizes: tuple[int, ...], wanted: bool) -> Tensor:
    """The softmax that transformers' modules return beside their output, and that their callers mostly drop."""

    def compute() -> Tensor:
        return logits.softmax(-1).unflatten(-1, last_sizes)

    return compute() if wanted or has_hooks(module) else LazyWeights.of(compute)


def replace_whole(module: nn.Module, mixins: Sequence[type[Replacement]]) -> None:
    """Mixes in the one of `mixins` whose host the module is, or raises CannotPatch."""
    by_code = {mixin.known: mixin for mixin in mixins}
    known = require_one(module, list(by_code), lambda known: try_out(module, by_code[known]))
    mix_in(module, by_code[known])


def try_out(module: nn.Module, mixin: type[Replacement]) -> None:
    """Compares a module or an encoder layer from a new release of transformers with its replacement."""
    if not issubclass(mixin, TransformersReplacement):
        raise CannotPatch("its code comes from a release that fastdetr has not been checked against")
    with trial_copy(module) as probe:
        for parameter in probe.parameters():
            nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
        examples = _examples(probe.eval(), mixin)
        expected = [probe(**example) for example in examples]
        mix_in(probe, mixin)
        actual = [probe.fused_forward(**example) for example in examples]
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def _examples(module: Any, mixin: type[Replacement]) -> list[dict[str, Any]]:
    """Keyword arguments for one of transformers' modules or encoder layers, with each kind of reference."""
    attention = getattr(module, "self_attn", module)
    shapes = [(2 + level, 4 + level) for level in range(attention.n_levels)]
    starts = [0, *itertools.accumulate(height * width for height, width in shapes)]
    pixels = starts.pop()
    query, positions, levels = torch.randn(3, 2, pixels, attention.d_model)
    arguments = {
        "hidden_states": query,
        "attention_mask": None if mixin is DFINEAttention else torch.rand(2, pixels) < 0.5,
        "encoder_hidden_states": levels,
        "position_embeddings": positions,
        "spatial_position_embeddings": positions,
        "spatial_shapes": torch.tensor(shapes),
        "spatial_shapes_list": shapes,
        "level_start_index": torch.tensor(starts),
        "output_attentions": True,
    }
    names = inspect.signature(module.forward).parameters
    arguments = {name: value for name, value in arguments.items() if name in names}
    references = [torch.rand(2, pixels, 1, 4)]
    if not issubclass(mixin, _BoxAttention):
        references.append(torch.rand(2, pixels, len(shapes), 2))
    return [arguments | {"reference_points": reference} for reference in references]


_MIXINS = (
    TransformersAttention,
    PixelDecoderAttention,
    RTDETRv2Attention,
    DFINEAttention,
    OriginalAttention,
    RFDETRAttention,
    GroundingDINOAttention,
    MMCVAttention,
)


def replace_module(module: nn.Module) -> str | None:
    """For a module that predicts sampling offsets, but for those that only ever get our op beneath them."""
    keeps_own_code = type(module).__name__ == "MSDeformableAttention" or "ultralytics" in type(module).__module__
    if not hasattr(module, "sampling_offsets") or keeps_own_code:
        return None
    replace_whole(module, _MIXINS)
    return "fused deformable attention"


REPLACERS: list[Replacer] = [Replacer("attention", replace_module)]

"""Replacements for transformers' deformable attention modules, and the trial that admits a new release's."""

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
from fastdetr.integrations.machinery.known_code import KnownCode
from fastdetr.integrations.machinery.replacement import Replacement, child_edit
from fastdetr.integrations.machinery.swapping import CannotPatch, mix_in, trial_copy
from fastdetr.nn.deformable_attention import attend, offsets_and_logits, project_value, with_positions
from fastdetr.nn.lazy_weights import lazy_weights
from fastdetr.nn.level_shapes import level_shapes
from fastdetr.nn.stock import apply_linear, has_hooks
from fastdetr.ops.deformable_attention import Shapes


class TransformersReplacement(Replacement):
    """transformers' models agree on their first two arguments, and on the names but not the order of the others."""

    def cannot_fuse(self, *arguments: Any, **options: Any) -> str | None:
        """Says why this call must run the host's code, or returns None."""
        return "it was given more than two arguments by position" if len(arguments) > 2 else None


class _Attention(TransformersReplacement):
    """What transformers' attention modules share."""

    def cannot_fuse(self: Any, *arguments: Any, **options: Any) -> str | None:
        """The host's output is computed from the weights that it returns, and Grad-CAM reads their gradient."""
        if torch.is_grad_enabled() and (options.get("output_attentions") or has_hooks(self)):
            return "its attention weights are recorded, with their gradient"
        return TransformersReplacement.cannot_fuse(self, *arguments, **options)


class TransformersAttention(_Attention, OverOurSampling):
    """The module of transformers' Deformable DETR, Grounding DINO, RT-DETR, LW-DETR and their copies."""

    known = KnownCode("deformable/transformers module")

    def cannot_fuse(self: Any, *arguments: Any, **options: Any) -> str | None:
        """The child that samples is bypassed."""
        if not isinstance(self.attn, SamplingChild):
            return "its attn is edited"
        return child_edit("attn", self.attn, SamplingChild.known) or super().cannot_fuse(*arguments, **options)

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
        **unused: Any,
    ) -> tuple[Tensor, Tensor]:
        """Returns the output [B, Q, N] and the weights [B, Q, M, L, P / L]."""
        query = with_positions(hidden_states, position_embeddings)
        padding = None if attention_mask is None else self.padding_of(attention_mask)
        shapes = level_shapes(spatial_shapes_list)
        counts = [self.n_points] * self.n_levels
        given = query, reference_points, encoder_hidden_states, padding
        output, logits = attend(self, *given, shapes=shapes, heads=self.n_heads, points_per_level=counts)
        return output, _weights(logits, (self.n_levels, self.n_points))


class PixelDecoderAttention(TransformersAttention):
    """The module of transformers' Mask2Former and OneFormer. It has no child, and the opposite mask."""

    known = KnownCode("deformable/transformers pixel decoder module")
    cannot_fuse = _Attention.cannot_fuse

    def padding_of(self, attention_mask: Tensor) -> Tensor:
        """Returns boolean [B, S], True for padding."""
        return attention_mask


class _BoxAttention(_Attention):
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
        return output, _weights(logits, (logits.shape[-1],))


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


def _weights(logits: Tensor, last_sizes: tuple[int, ...]) -> Tensor:
    """The softmax that transformers' modules return beside their output."""
    shape = *logits.shape[:-1], *last_sizes
    return lazy_weights(lambda logits: logits.softmax(-1).view(shape), shape, logits)


def try_out(module: nn.Module, mixin: type[Replacement]) -> None:
    """Compares a module or an encoder layer from a new release of transformers with its replacement."""
    if not issubclass(mixin, TransformersReplacement):
        raise CannotPatch("its code comes from a release that fastdetr has not been checked against")
    with trial_copy(module) as probe, torch.no_grad():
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


MIXINS = (TransformersAttention, PixelDecoderAttention, RTDETRv2Attention, DFINEAttention)

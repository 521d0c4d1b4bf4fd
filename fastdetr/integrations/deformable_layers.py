"""Replaces the encoder layers around deformable attention, to fuse dropout + add + LayerNorm, and ReLU + dropout.

These layers see every pixel of every level, so each pass that is saved counts. Their attention is called as it is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdetr import ops
from fastdetr.cpu.feed_forward import in_blocks
from fastdetr.cpu.linear import linear
from fastdetr.integrations.deformable_modules import replace_whole
from fastdetr.integrations.deformable_transformers import TransformersReplacement, try_out
from fastdetr.integrations.machinery.known_code import KnownCode
from fastdetr.integrations.machinery.replacement import Replacement, Replacer, child_edit
from fastdetr.nn.deformable_attention import with_positions
from fastdetr.nn.stock import apply_linear, dropout_rate, is_plain_linear, is_stock

_BYPASSED = "a norm or dropout in it is replaced or has a hook"


class _AfterAttention(NamedTuple):
    """The rest of a post-norm encoder layer, as the host has it now."""

    attention_dropout: float
    attention_norm: nn.LayerNorm
    widen: nn.Linear
    activation: Callable[[Tensor], Tensor]
    hidden_dropout: float
    narrow: nn.Linear
    final_dropout: float
    final_norm: nn.LayerNorm

    def run(self, tokens: Tensor, attended: Tensor) -> Tensor:
        tokens = _add_and_normalise(attended, tokens, self.attention_norm, self.attention_dropout)
        return _add_and_normalise(self.feed_forward(tokens), tokens, self.final_norm, self.final_dropout)

    def feed_forward(self, tokens: Tensor) -> Tensor:
        if not (is_plain_linear(self.widen) and _is_relu(self.activation) and is_plain_linear(self.narrow)):
            hidden = self.activation(apply_linear(self.widen, tokens))
            return apply_linear(self.narrow, F.dropout(hidden, self.hidden_dropout))
        # Bound now, since a backward pass that runs this again must see the same weights.
        widen = partial(linear, weight=self.widen.weight, bias=self.widen.bias)
        narrow = partial(linear, weight=self.narrow.weight, bias=self.narrow.bias)

        def network(block: Tensor) -> Tensor:
            return narrow(ops.bias_relu(widen(block), dropout_p=self.hidden_dropout))

        return in_blocks(network, tokens, self.widen.out_features)


def _add_and_normalise(branch: Tensor, residual: Tensor, norm: nn.LayerNorm, dropout_p: float) -> Tensor:
    return ops.add_layer_norm(branch, residual, norm.weight, norm.bias, dropout_p=dropout_p, eps=norm.eps)


def _is_relu(activation: object) -> bool:
    return is_stock(activation, nn.ReLU) if isinstance(activation, nn.Module) else activation is F.relu


def _are_plain_norms(*norms: Any) -> bool:
    return all([is_stock(norm, nn.LayerNorm) and norm.bias is not None and norm.bias.dim() == 1 for norm in norms])


class OriginalLayer(Replacement):
    """The encoder layer of Deformable-DETR, DINO, Mask2Former and MaskDINO."""

    known = KnownCode("deformable/original layer")

    def cannot_fuse(self: Any, *arguments: Any, **options: Any) -> str | None:
        """Says why this call must run the host's code, or returns None."""
        if getattr(self, "add_channel_attention", False):
            return "it has channel attention"
        plain_dropouts = [is_stock(dropout, nn.Dropout) for dropout in (self.dropout1, self.dropout2, self.dropout3)]
        return None if all(plain_dropouts) and _are_plain_norms(self.norm1, self.norm2) else _BYPASSED

    def call_attention(self: Any, *arguments: Tensor | None) -> Tensor:
        """Takes the arguments of the original `MSDeformAttn`."""
        return self.self_attn(*arguments)

    def fused_forward(
        self: Any,
        src: Tensor,
        pos: Tensor | None,
        reference_points: Tensor,
        spatial_shapes: Tensor,
        level_start_index: Tensor,
        padding_mask: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
    ) -> Tensor:
        """Returns [B, S, N]. The hosts have two names for the mask."""
        padding = key_padding_mask if padding_mask is None else padding_mask
        query = with_positions(src, pos)
        attended = self.call_attention(query, reference_points, src, spatial_shapes, level_start_index, padding)
        rest = _AfterAttention(
            attention_dropout=dropout_rate(self.dropout1),
            attention_norm=self.norm1,
            widen=self.linear1,
            activation=self.activation,
            hidden_dropout=dropout_rate(self.dropout2),
            narrow=self.linear2,
            final_dropout=dropout_rate(self.dropout3),
            final_norm=self.norm2,
        )
        return rest.run(src, attended)


class GroundingDINOLayer(OriginalLayer):
    """The encoder layer of the GroundingDINO repository."""

    known = KnownCode("deformable/GroundingDINO layer")

    def call_attention(self: Any, *arguments: Tensor | None) -> Tensor:
        """Takes the arguments of the original `MSDeformAttn`."""
        names = "query", "reference_points", "value", "spatial_shapes", "level_start_index", "key_padding_mask"
        return self.self_attn(**dict(zip(names, arguments, strict=True)))


class _TransformersLayer(TransformersReplacement):
    """What the encoder layers of transformers' models share."""

    def cannot_fuse(self: Any, *arguments: Any, **options: Any) -> str | None:
        if not _are_plain_norms(self.self_attn_layer_norm, self.final_layer_norm):
            return _BYPASSED
        return TransformersReplacement.cannot_fuse(self, *arguments, **options)

    def trains(self: Any, part: nn.Module) -> bool:
        return part.training

    def encode(
        self: Any, feed_forward: Any, hidden_states: Tensor, attention_mask: Tensor | None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """Returns the new tokens and the attention's weights. `feed_forward` is the module that holds fc1 and fc2."""
        attended, weights = self.self_attn(
            hidden_states=hidden_states,
            attention_mask=attention_mask,
            encoder_hidden_states=hidden_states,
            encoder_attention_mask=attention_mask,
            **options,
        )
        rest = _AfterAttention(
            attention_dropout=self.dropout if self.trains(self) else 0.0,
            attention_norm=self.self_attn_layer_norm,
            widen=feed_forward.fc1,
            activation=feed_forward.activation_fn,
            hidden_dropout=feed_forward.activation_dropout if self.trains(feed_forward) else 0.0,
            narrow=feed_forward.fc2,
            final_dropout=feed_forward.dropout if self.trains(feed_forward) else 0.0,
            final_norm=self.final_layer_norm,
        )
        tokens = rest.run(hidden_states, attended)
        # The host waits for the device to see whether to clamp. Only in fp16 can a norm's output be that large.
        if self.trains(self) and tokens.dtype == torch.float16:
            largest = torch.finfo(torch.float16).max - 1000
            tokens = tokens.clamp(-largest, largest)
        return tokens, weights


class DeformableDETRLayer(_TransformersLayer):
    """The encoder layer of transformers' Deformable DETR, whose feed-forward is a child module."""

    known = KnownCode("deformable/transformers Deformable DETR layer")
    known_mlp = KnownCode("deformable/transformers Deformable DETR feed-forward")

    def cannot_fuse(self: Any, *arguments: Any, **options: Any) -> str | None:
        """The child is bypassed."""
        return child_edit("mlp", self.mlp, self.known_mlp) or _TransformersLayer.cannot_fuse(
            self, *arguments, **options
        )

    def fused_forward(
        self: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        *,
        spatial_position_embeddings: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """Returns [B, S, N]."""
        names = "reference_points", "spatial_shapes", "spatial_shapes_list", "level_start_index"
        given = {name: options.get(name) for name in names} | {"position_embeddings": spatial_position_embeddings}
        tokens, _ = self.encode(self.mlp, hidden_states, attention_mask, **given)
        return tokens


class TransformersGroundingDINOLayer(_TransformersLayer):
    """The deformable layer of transformers' Grounding DINO and MM Grounding DINO."""

    known = KnownCode("deformable/transformers Grounding DINO layer")

    def fused_forward(self: Any, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        """Returns the tokens [B, S, N] and the attention's weights."""
        return self.encode(self, *arguments, **options)


class Mask2FormerLayer(_TransformersLayer):
    """The layer of transformers' Mask2Former pixel decoder."""

    known = KnownCode("deformable/transformers Mask2Former layer")

    def fused_forward(self: Any, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
        """Returns the tokens [B, S, N], and if asked the attention's weights, with the batch second."""
        tokens, weights = self.encode(self, *arguments, **options)
        return (tokens, weights.transpose(0, 1)) if options.get("output_attentions") else (tokens,)


class OneFormerLayer(_TransformersLayer):
    """The layer of transformers' OneFormer pixel decoder."""

    known = KnownCode("deformable/transformers OneFormer layer")

    def trains(self: Any, part: nn.Module) -> bool:
        """Its config decides this, and not `train()`."""
        return self.is_training

    def fused_forward(self: Any, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
        """Returns the tokens [B, S, N], and if asked the attention's weights."""
        tokens, weights = self.encode(self, *arguments, **options)
        return (tokens, weights) if options.get("output_attentions") else (tokens,)


_MIXINS = (
    DeformableDETRLayer,
    TransformersGroundingDINOLayer,
    Mask2FormerLayer,
    OneFormerLayer,
    OriginalLayer,
    GroundingDINOLayer,
)


def replace_layer(module: Any) -> str | None:
    """For a layer whose self-attention is deformable."""
    if not hasattr(getattr(module, "self_attn", None), "sampling_offsets"):
        return None
    if hasattr(module, "mlp"):
        DeformableDETRLayer.known_mlp.require(module.mlp, lambda: try_out(module, DeformableDETRLayer))
    replace_whole(module, _MIXINS)
    return "fused dropout, residual sums, norms and ReLU"


REPLACERS: list[Replacer] = [Replacer("encoder", replace_layer)]

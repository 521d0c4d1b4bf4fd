"""DETR's transformer. Tokens are [L, B, D], as in the original."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastdetr.config import ModelConfig
from fastdetr.cpu.linear import linear
from fastdetr.nn.attention import MultiheadAttention
from fastdetr.nn.stock import Checkpointable, has_hooks, is_stock
from fastdetr.nn.transformer_layers import DecoderLayer, EncoderLayer, Memory, Projected
from fastdetr.reference.dropout import draw_keys, supplied

_STOCK_PARTS = (EncoderLayer, DecoderLayer, MultiheadAttention, nn.Linear, nn.LayerNorm, nn.Dropout)


def _with_one_draw(layers: Any, tokens: Tensor, key_lengths: Sequence[int]) -> Sequence[Callable[..., Tensor]]:
    """The layers, with all their dropout keys drawn in one launch. A recomputed layer gets the same ones again."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not layers.training:
        return layers
    # Someone else's part might recompute itself, and then it has to draw for itself.
    parts = [part for layer in layers for part in (layer, *layer.children())]
    if not all(type(part) in _STOCK_PARTS and "forward" not in vars(part) for part in parts):
        return layers
    if not any(layer.dropout.p > 0 for layer in layers):
        return layers
    counts = [layer.count_dropout_keys(tokens, key_lengths) for layer in layers]
    shares = draw_keys(sum(counts), device=tokens.device).split(counts)
    return [functools.partial(_call_with_keys, layer, keys) for layer, keys in zip(layers, shares, strict=True)]


def _call_with_keys(layer: nn.Module, keys: Tensor, *inputs: Any) -> Tensor:
    with supplied(keys):
        return layer(*inputs)


class Encoder(nn.Module, Checkpointable):
    """Self-attention layers over an image's tokens."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.enc_layers))
        self.norm = nn.LayerNorm(config.hidden_dim) if config.pre_norm else None

    def forward(self, tokens: Tensor, positions: Tensor, padding: Tensor | None) -> Tensor:
        """Takes tokens and positions [L, B, D] and boolean padding [B, L], and returns the memory [L, B, D]."""
        for layer in _with_one_draw(self.layers, tokens, [tokens.shape[0]]):
            tokens = self.run(layer, tokens, positions, padding)
        return tokens if self.norm is None else self.norm(tokens)


class Decoder(nn.Module, Checkpointable):
    """Layers in which the queries attend to each other and to the memory."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(DecoderLayer(config) for _ in range(config.dec_layers))
        self.norm = nn.LayerNorm(config.hidden_dim)
        self.feeds_norm = config.decoder_feeds_norm

    def forward(self, positions: Tensor, memory: Memory) -> Tensor:
        """Takes the queries' positions [Q, B, D], and returns every layer's normalised output [layers, Q, B, D]."""
        tokens = positions.new_zeros(positions.shape)
        outputs = []
        layers = _with_one_draw(self.layers, tokens, [tokens.shape[0], memory.keys.shape[0]])
        for layer, projected in zip(layers, self._project(memory), strict=True):
            tokens = self.run(layer, tokens, positions, memory, projected)
            if self.feeds_norm:
                tokens = self.norm(tokens)
            outputs.append(tokens)
        if self.feeds_norm:
            return torch.stack([*outputs[:-1], self.norm(tokens)])
        return self.norm(torch.stack(outputs))

    def _project(self, memory: Memory) -> list[Projected | None]:
        """All layers' keys from one matrix product, and their values from another."""
        modules = [layer.multihead_attn for layer in self.layers]
        if not all([is_stock(module, MultiheadAttention) for module in modules]):
            return [None] * len(modules)
        weights = [module.in_proj_weight.chunk(3) for module in modules]
        biases = [module.in_proj_bias.chunk(3) for module in modules]
        query_weights, key_weights, value_weights = zip(*weights, strict=True)
        query_biases, key_biases, value_biases = zip(*biases, strict=True)
        keys = _all_linears(memory.keys, key_weights, key_biases)
        values = _all_linears(memory.values, value_weights, value_biases)
        return [Projected(*parts) for parts in zip(query_weights, query_biases, keys, values, strict=True)]


def _all_linears(tokens: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> Sequence[Tensor]:
    return linear(tokens, torch.cat(list(weights)), torch.cat(list(biases))).chunk(len(weights), -1)


class Transformer(nn.Module):
    """The encoder and the decoder, with the original's arguments and state dict."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.encoder = Encoder(config)
        self.decoder = Decoder(config)
        self.d_model = config.hidden_dim
        self.nhead = config.nheads
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.xavier_uniform_(parameter)

    def forward(
        self, src: Tensor, mask: Tensor | None, query_embed: Tensor, pos_embed: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Encodes a feature map, and decodes the queries from it.

        Args:
            src: [B, D, H, W].
            mask: Boolean [B, H, W], True on padding.
            query_embed: The queries' positions, [Q, D] or [B, Q, D].
            pos_embed: The map's positions, [B or 1, D, H, W].

        Returns:
            The decoder layers' outputs [layers, B, Q, D], and the memory [B, D, H, W].
        """
        batch, channels, height, width = src.shape
        tokens = _as_tokens(src, batch)
        positions = _as_tokens(pos_embed, batch)
        padding = None if mask is None else mask.flatten(1)
        place = None
        if padding is not None and self._packs_tokens():
            place = _packed_places(padding)
            padding = torch.empty_like(padding).scatter_(1, place, padding)
            place = place.T[..., None].expand(-1, -1, channels)
            tokens = tokens.new_empty(tokens.shape).scatter_(0, place, tokens)
            positions = positions.new_empty(positions.shape).scatter_(0, place, positions)
        positions = positions.contiguous()

        memory = self.encoder(tokens.contiguous(), positions, padding)
        queries = query_embed.expand(batch, -1, -1).transpose(0, 1).contiguous()
        outputs = self.decoder(queries, Memory(keys=memory + positions, values=memory, padding=padding))
        if place is not None:
            memory = memory.gather(0, place)
        return outputs.transpose(1, 2), memory.unflatten(0, (height, width)).permute(2, 3, 0, 1)

    def autocast_parameters(self) -> list[nn.Parameter]:
        """The parameters that only matrix products read, which autocast would cast one by one."""
        layers = [part for part in self.modules() if is_stock(part, EncoderLayer) or is_stock(part, DecoderLayer)]
        parts = [part for layer in layers for part in layer.children()]
        plain = [part for part in parts if is_stock(part, nn.Linear) or is_stock(part, MultiheadAttention)]
        return [parameter for part in plain for parameter in part.parameters()]

    def _packs_tokens(self) -> bool:
        """The kernel skips trailing padding. Hooks, though, expect tokens in the image's order."""
        watched = any([has_hooks(module) for module in self.modules() if module is not self])
        return not watched and not torch.compiler.is_exporting()


def _as_tokens(grid: Tensor, batch: int) -> Tensor:
    """[H x W, B, D] from [B or 1, D, H, W]."""
    return grid.permute(2, 3, 0, 1).flatten(0, 1).expand(-1, batch, -1)


def _packed_places(padding: Tensor) -> Tensor:
    """Where each token goes when the real ones move to the front, in order: [B, L]."""
    real_before = (~padding).cumsum(1)
    return torch.where(padding, real_before[:, -1:] + padding.cumsum(1), real_before) - 1

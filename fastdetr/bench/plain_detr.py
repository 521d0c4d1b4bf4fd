"""DETR as it is usually written, from stock PyTorch modules: the baseline. It shares our state dict."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from fastdetr.config import ModelConfig
from fastdetr.models.families import FAMILIES
from fastdetr.models.set_predictor import MLP
from fastdetr.nn.positions import SinePositions
from fastdetr.structures.nested import NestedTensor


class _Layer(nn.Module):
    def __init__(self, config: ModelConfig, decodes: bool) -> None:
        super().__init__()
        width = config.hidden_dim
        self.self_attn = nn.MultiheadAttention(width, config.nheads, config.dropout)
        if decodes:
            self.multihead_attn = nn.MultiheadAttention(width, config.nheads, config.dropout)
        self.linear1, self.linear2 = nn.Linear(width, config.dim_feedforward), nn.Linear(config.dim_feedforward, width)
        self.norm1, self.norm2, self.dropout = nn.LayerNorm(width), nn.LayerNorm(width), nn.Dropout(config.dropout)
        self.norm3 = nn.LayerNorm(width) if decodes else None

    def forward(
        self, x: Tensor, positions: Tensor, padding: Tensor | None, memory: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        placed = x + positions
        x = self.norm1(
            x + self.dropout(self.self_attn(placed, placed, x, key_padding_mask=None if memory else padding)[0])
        )
        if memory:
            x = self.norm2(
                x
                + self.dropout(self.multihead_attn(x + positions, sum(memory), memory[0], key_padding_mask=padding)[0])
            )
        return (self.norm3 or self.norm2)(x + self.dropout(self.linear2(self.dropout(self.linear1(x).relu()))))


def _transformer(config: ModelConfig) -> nn.ModuleDict:
    encoder = {"layers": nn.ModuleList(_Layer(config, False) for _ in range(config.enc_layers))}
    decoder = {
        "layers": nn.ModuleList(_Layer(config, True) for _ in range(config.dec_layers)),
        "norm": nn.LayerNorm(config.hidden_dim),
    }
    return nn.ModuleDict({"encoder": nn.ModuleDict(encoder), "decoder": nn.ModuleDict(decoder)})


class PlainDETR(nn.Module):
    """Post-norm with sine positions. Also LETR's two stages, by `config.architecture`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.key = FAMILIES[config.architecture].key
        self.positions, self.aux_loss = SinePositions(config.hidden_dim), config.aux_loss
        self.backbone: Any
        if config.architecture == "letr_fine":
            self.letr = PlainDETR(config.changed(architecture="letr_coarse")).requires_grad_(False)
            self.backbone, channels = self.letr.backbone, self.letr.input_proj.in_channels // 2
        else:
            resnet = torchvision.models.get_model(config.backbone, norm_layer=torchvision.ops.FrozenBatchNorm2d)
            resnet.conv1.requires_grad_(False)
            resnet.layer1.requires_grad_(False)
            body = torchvision.models._utils.IntermediateLayerGetter(resnet, {"layer3": "fine", "layer4": "coarse"})
            self.backbone, channels = nn.Sequential(nn.ModuleDict({"body": body})), resnet.fc.in_features
            self.query_embed = nn.Embedding(config.num_queries, config.hidden_dim)
        self.input_proj: nn.Conv2d = nn.Conv2d(channels, config.hidden_dim, 1)
        self.transformer: Any = _transformer(config)
        self.class_embed = nn.Linear(config.hidden_dim, config.num_classes + 1)
        self.add_module("bbox_embed" if self.key == "boxes" else "lines_embed", MLP(config.hidden_dim, 4))

    @classmethod
    def like(cls, model: Any) -> "PlainDETR":
        plain = cls(model.config)
        plain.load_state_dict(copy.deepcopy(model.state_dict()))
        return plain.to(next(model.parameters()).device).train(model.training)

    def decode(self, features: Tensor, mask: Tensor | None, queries: Tensor | None = None) -> Tensor:
        mask = None if mask is None else F.interpolate(mask[None].float(), features.shape[2:])[0].bool()
        padding = None if mask is None else mask.flatten(1)
        memory, positions = (
            grid.flatten(2).permute(2, 0, 1)
            for grid in (self.input_proj(features), self.positions(NestedTensor(features, mask)))
        )
        for layer in self.transformer.encoder.layers:
            memory = layer(memory, positions, padding)
        queries = self.query_embed.weight[:, None].repeat(1, len(features), 1) if queries is None else queries
        x, outputs = torch.zeros_like(queries), []
        for layer in self.transformer.decoder.layers:
            x = layer(x, queries, padding, (memory, positions))
            outputs.append(self.transformer.decoder.norm(x))
        return torch.stack(outputs)

    def forward(self, samples: NestedTensor) -> dict[str, Any]:
        features = self.backbone[0].body(samples.tensors)
        if hasattr(self, "letr"):
            decoded = self.decode(
                features["fine"], samples.mask, self.letr.decode(features["coarse"], samples.mask)[-1]
            )
        else:
            decoded = self.decode(features["coarse"], samples.mask)
        decoded = decoded.transpose(1, 2)
        logits, coords = (
            self.class_embed(decoded),
            self.get_submodule("bbox_embed" if self.key == "boxes" else "lines_embed")(decoded).sigmoid(),
        )
        *earlier, last = ({"pred_logits": a, f"pred_{self.key}": b} for a, b in zip(logits, coords, strict=True))
        return last | ({"aux_outputs": earlier} if self.aux_loss else {})

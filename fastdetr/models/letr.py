"""LETR: DETR for line segments, and a finer second stage on top of it."""

from typing import Any

from torch import nn

from fastdetr.config import ModelConfig
from fastdetr.models.detr import DETR, MLP, SetPredictor
from fastdetr.nn.transformer import Transformer
from fastdetr.structures.nested import as_nested


class CoarseLETR(DETR):
    key = "lines"


class FineLETR(SetPredictor):
    """A second transformer on layer3, whose query positions are the frozen coarse stage's outputs."""

    key = "lines"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.aux_loss = config, config.aux_loss
        self.letr = CoarseLETR(config, levels=(2, 3)).requires_grad_(False)
        self.backbone = self.letr.backbone
        self.input_proj = nn.Conv2d(self.backbone.channels[0], config.hidden_dim, 1)
        self.transformer = Transformer(config)
        self.class_embed = nn.Linear(config.hidden_dim, config.num_classes + 1)
        self.lines_embed = MLP(config.hidden_dim, 4)

    def forward(self, samples: Any) -> dict[str, Any]:
        (fine, coarse), (fine_positions, coarse_positions) = self.backbone(as_nested(samples))
        queries = self.letr.transform(coarse, coarse_positions)[0][-1]
        decoded, _ = self.transformer(
            self.input_proj(fine.tensors), fine.mask, queries, fine_positions.to(queries.dtype)
        )
        return self.heads(decoded)

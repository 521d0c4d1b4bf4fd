"""DETR, with the original's state-dict keys and parameter order."""

from typing import NamedTuple

from torch import Tensor, nn

from fastdetr.config import ModelConfig
from fastdetr.models.detector import Detector, ModelOutputs
from fastdetr.models.set_predictor import MLP, Images, SetPredictor
from fastdetr.nn.backbone import Joiner
from fastdetr.nn.transformer import Transformer
from fastdetr.structures.nested import NestedTensor, as_nested


class Transformed(NamedTuple):
    """What the transformer takes and gives."""

    decoded: Tensor  # each decoder layer's output, [L, B, Q, D]
    memory: Tensor  # the encoder's output, [B, D, h, w]
    projected: Tensor  # the encoder's input, [B, D, h, w]


class DETR(SetPredictor):
    """A backbone, a transformer, and heads for classes and boxes.

    Args:
        config: the architecture.
        backbone: a user's module in place of the ResNet.
        levels: the ResNet's stages to keep the features of, from 0. The transformer takes the last.
    """

    def __init__(self, config: ModelConfig, backbone: nn.Module | None = None, levels: tuple[int, ...] = (3,)) -> None:
        super().__init__()
        joiner = Joiner(config, levels, backbone)
        self.config = config
        self.num_queries = config.num_queries
        self.aux_loss = config.aux_loss
        self.transformer = Transformer(config)
        self.class_embed = nn.Linear(config.hidden_dim, self.family.scores.num_logits(config.num_classes))
        self.add_module("bbox_embed" if self.key == "boxes" else "lines_embed", MLP(config.hidden_dim, 4))
        self.query_embed = nn.Embedding(config.num_queries, config.hidden_dim)
        self.input_proj = nn.Conv2d(joiner.num_channels, config.hidden_dim, 1)
        self.backbone = joiner

    def forward(self, samples: Images) -> ModelOutputs:
        """Returns `pred_logits` [B, Q, C + 1], and `pred_boxes` [B, Q, 4] as (cx, cy, w, h) in fractions.

        With `aux_loss`, `aux_outputs` lists the same for each earlier decoder layer.
        """
        features, positions = self.backbone(as_nested(samples))
        return self.heads(self.transform(features[-1], positions[-1]).decoded)

    def transform(self, features: NestedTensor, positions: Tensor) -> Transformed:
        """Runs the transformer on a feature map [B, C, h, w] with its position encodings [B, D, h, w]."""
        projected = self.input_proj(features.tensors)
        queries = self.query_embed.weight
        decoded, memory = self.transformer(projected, features.mask, queries, positions.to(queries.dtype))
        return Transformed(decoded, memory, projected)

    def key_in(self, source: Detector, key: str) -> str | None:
        """A model with a mask head keeps its DETR under `detr`."""
        return f"detr.{key}" if source.config.masks else key

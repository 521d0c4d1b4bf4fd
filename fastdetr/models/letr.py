"""LETR: DETR for line segments, and a finer second stage on top of it."""

from torch import nn

from fastdetr.config import ModelConfig
from fastdetr.models.detector import Detector, ModelOutputs
from fastdetr.models.detr import DETR
from fastdetr.models.set_predictor import MLP, Images, SetPredictor
from fastdetr.nn.transformer import Transformer
from fastdetr.structures.nested import as_nested


class CoarseLETR(DETR):
    """DETR with `pred_lines` [B, Q, 4], as (x1, y1, x2, y2) in fractions, in place of boxes."""

    def key_in(self, source: Detector, key: str) -> str | None:
        """What a model for boxes has learnt in its heads and queries is of no use for lines."""
        if source.key == "boxes" and key.startswith(("class_embed.", "lines_embed.", "query_embed.")):
            return None
        return super().key_in(source, key)


class FineLETR(SetPredictor):
    """A second transformer on layer3, whose query positions are the frozen coarse stage's outputs."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.aux_loss = config.aux_loss
        self.letr = CoarseLETR(config, levels=(2, 3)).requires_grad_(False)
        self.backbone = self.letr.backbone
        self.input_proj = nn.Conv2d(self.backbone.channels[0], config.hidden_dim, 1)
        self.transformer = Transformer(config)
        self.class_embed = nn.Linear(config.hidden_dim, self.family.scores.num_logits(config.num_classes))
        self.lines_embed = MLP(config.hidden_dim, 4)

    def forward(self, samples: Images) -> ModelOutputs:
        """Returns `pred_logits` and `pred_lines`, as the coarse model does."""
        (fine, coarse), (fine_positions, coarse_positions) = self.backbone(as_nested(samples))
        queries = self.letr.transform(coarse, coarse_positions).decoded[-1]
        projected = self.input_proj(fine.tensors)
        decoded, _ = self.transformer(projected, fine.mask, queries, fine_positions.to(queries.dtype))
        return self.heads(decoded)

    def key_in(self, source: Detector, key: str) -> str | None:
        """Both stages start as copies of a coarse model, but for the projection of layer3, which is new."""
        if isinstance(source, FineLETR):
            return key
        return None if key.startswith("input_proj.") else key.removeprefix("letr.")

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastdetr.config import LossConfig, ModelConfig
from fastdetr.losses.criterion import SetCriterion
from fastdetr.losses.matcher import HungarianMatcher
from fastdetr.models.detector import Detector
from fastdetr.models.postprocess import PostProcess
from fastdetr.nn.backbone import Joiner
from fastdetr.nn.transformer import Transformer
from fastdetr.structures.batch import Batch
from fastdetr.structures.nested import NestedTensor, as_nested


class MLP(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, outputs)])

    def forward(self, x: Tensor) -> Tensor:
        return self.layers[2](self.layers[1](self.layers[0](x).relu()).relu())


class SetPredictor(Detector):
    """A model that gives a fixed set of predictions and trains with SetCriterion."""

    class_heads: tuple[str, ...] = ("class_embed",)
    aux_loss: bool
    class_embed: Any
    transformer: Transformer
    backbone: Any

    @property
    def ignores_padding(self) -> bool:  # type: ignore[override]
        if self.config.backbone == "custom":
            return False
        return self.config.isolate_padding or self.config.fixed_input_size is not None

    @property
    def replayable(self) -> bool:  # type: ignore[override]
        return self.ignores_padding and not self.config.masks  # a graph's buckets add padding

    def coords_head(self) -> Any:
        return self.bbox_embed if self.key == "boxes" else self.lines_embed

    def heads(self, decoded: Tensor) -> dict[str, Any]:
        """From the decoder layers' outputs, outside autocast: half precision moves boxes by whole pixels."""
        decoded = (decoded if self.aux_loss else decoded[-1:]).to(self.transformer.decoder.norm.weight.dtype)
        with contextlib.nullcontext() if decoded.is_meta else torch.autocast(decoded.device.type, enabled=False):
            logits, coords = self.class_embed(decoded), self.coords_head()(decoded).sigmoid()
        if not self.aux_loss:
            return {"pred_logits": logits[0], f"pred_{self.key}": coords[0]}
        *earlier, last = [
            {"pred_logits": a, f"pred_{self.key}": b} for a, b in zip(logits.unbind(), coords.unbind(), strict=True)
        ]
        return {**last, "aux_outputs": earlier}

    def infer(self, batch: Batch) -> dict[str, Any]:
        return {name: value for name, value in self(self.normalised(batch)).items() if name != "aux_outputs"}

    def decode(self, outputs: dict[str, Any], batch: Batch, threshold: float) -> list[dict[str, Tensor]]:
        results = []
        for result in PostProcess()(outputs, self.box_frames(batch)):
            scores, queries = result["scores"].sort(descending=True, stable=True)
            queries = queries[~(scores < threshold)]
            results.append({name: values[queries] for name, values in result.items()} | {"queries": queries})
        return results

    def build_criterion(self, settings: LossConfig) -> SetCriterion:
        config = self.live_config()
        weights = {"loss_ce": 1.0, "loss_line": settings.bbox_loss_coef}
        if self.key == "boxes":
            weights = {"loss_ce": 1.0, "loss_bbox": settings.bbox_loss_coef, "loss_giou": settings.giou_loss_coef}
        if config.masks:
            weights |= {"loss_mask": settings.mask_loss_coef, "loss_dice": settings.dice_loss_coef}
        if config.aux_loss:
            weights |= {
                f"{name}_{layer}": weight for layer in range(config.dec_layers - 1) for name, weight in weights.items()
            }
        matcher = HungarianMatcher(settings.set_cost_class, settings.set_cost_bbox, settings.set_cost_giou)
        losses = ["labels", self.key, "cardinality", *(["masks"] if config.masks else [])]
        return SetCriterion(
            config.num_classes, matcher, weights, settings.eos_coef, losses, class_loss=settings.class_loss
        )

    def losses(self, batch: Batch, criterion: Any, num_boxes: Tensor) -> dict[str, Tensor]:
        losses = criterion(self(self.normalised(batch)), batch.targets, num_boxes)
        return {"loss": criterion.total(losses), **losses}

    def resnet(self) -> nn.Module:
        return self.backbone[0].body

    def pinned_to_fp32(self) -> list[nn.Module]:
        return [part for model in self._stages() for part in (model.class_embed, model.coords_head())]

    def live_config(self) -> ModelConfig:
        *_, first_stage = stages = list(self._stages())
        classes = getattr(stages[0].class_embed, "out_features", self.config.num_classes + 1) - 1
        queries: Any = first_stage.query_embed
        return self.config.changed(num_classes=classes, num_queries=len(queries.weight), aux_loss=stages[0].aux_loss)

    def _stages(self) -> Iterator["SetPredictor"]:
        """Those with heads of their own, outermost first."""
        return (
            module for module in self.modules() if isinstance(module, SetPredictor) and hasattr(module, "class_embed")
        )


class DETR(SetPredictor):
    def __init__(self, config: ModelConfig, backbone: nn.Module | None = None, levels: tuple[int, ...] = (3,)) -> None:
        super().__init__()
        joiner = Joiner(config, levels, backbone)
        self.config, self.num_queries, self.aux_loss = config, config.num_queries, config.aux_loss
        self.transformer = Transformer(config)
        self.class_embed = nn.Linear(config.hidden_dim, config.num_classes + 1)
        self.add_module("bbox_embed" if self.key == "boxes" else "lines_embed", MLP(config.hidden_dim, 4))
        self.query_embed = nn.Embedding(config.num_queries, config.hidden_dim)
        self.input_proj = nn.Conv2d(joiner.num_channels, config.hidden_dim, 1)
        self.backbone = joiner

    def forward(self, samples: Any) -> dict[str, Any]:
        """`samples` are normalised images: a batch, a list, or a NestedTensor."""
        features, positions = self.backbone(as_nested(samples))
        return self.heads(self.transform(features[-1], positions[-1])[0])

    def transform(self, features: NestedTensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The decoder layers' outputs, the encoder's memory, and the projected features."""
        projected = self.input_proj(features.tensors)
        positions = positions.to(self.query_embed.weight.dtype)
        return *self.transformer(projected, features.mask, self.query_embed.weight, positions), projected

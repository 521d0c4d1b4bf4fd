"""What DETR, its mask model and LETR share: a fixed set of predictions, which trains with SetCriterion."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from fastdetr.config import LossConfig, ModelConfig
from fastdetr.losses.criterion import SetCriterion
from fastdetr.losses.matcher import HungarianMatcher
from fastdetr.models.detector import Detections, Detector, ModelOutputs
from fastdetr.models.postprocess import best_detections
from fastdetr.nn.backbone import Joiner
from fastdetr.nn.transformer import Transformer
from fastdetr.structures.batch import Batch
from fastdetr.structures.nested import NestedTensor

# Normalised images: a batch [B, 3, H, W], a list of [3, H, W], or a NestedTensor.
Images = Tensor | Sequence[Tensor] | NestedTensor


class MLP(nn.Module):
    """Three linear layers with ReLUs between them, from [..., width] to [..., outputs]."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, outputs)])

    def forward(self, x: Tensor) -> Tensor:
        """Applies the layers to the last dimension."""
        x = self.layers[0](x).relu()
        x = self.layers[1](x).relu()
        return self.layers[2](x)


class SetPredictor(Detector):
    """A model whose `forward` takes Images, and gives `pred_logits` [B, Q, C] and `pred_boxes` or `pred_lines`."""

    aux_loss: bool
    class_embed: nn.Module
    query_embed: nn.Embedding
    transformer: Transformer
    backbone: Joiner

    @property
    def ignores_padding(self) -> bool:
        """Whether an image's result is the same beside images of any other size."""
        if self.config.backbone == "custom":
            return False
        return self.config.isolate_padding or self.config.fixed_input_size is not None

    @property
    def replayable(self) -> bool:
        """A graph's buckets add padding, and the mask head needs sizes from the host."""
        if self.config.position_embedding == "learned":  # they ask the device whether a large image fits their table
            return False
        return self.ignores_padding and not self.config.masks

    def coords_head(self) -> nn.Module:
        """Returns the module that gives boxes or lines."""
        return self.get_submodule("bbox_embed" if self.key == "boxes" else "lines_embed")

    def heads(self, decoded: Tensor) -> ModelOutputs:
        """Turns the decoder layers' outputs [L, B, Q, D] into predictions. With `aux_loss`, each layer has some."""
        if not self.aux_loss:
            decoded = decoded[-1:]
        decoded = decoded.to(self.transformer.decoder.norm.weight.dtype)
        # Half precision would move boxes by whole pixels.
        with torch.autocast(decoded.device.type, enabled=False):
            logits = self.class_embed(decoded)
            coords = self.coords_head()(decoded).sigmoid()
        *earlier, last = [
            {"pred_logits": layer_logits, f"pred_{self.key}": layer_coords}
            for layer_logits, layer_coords in zip(logits.unbind(), coords.unbind(), strict=True)
        ]
        return {**last, "aux_outputs": earlier} if self.aux_loss else last

    def infer(self, batch: Batch) -> ModelOutputs:
        """Returns the last layer's predictions."""
        outputs = self(self.normalised(batch))
        return {name: value for name, value in outputs.items() if name != "aux_outputs"}

    def decode(self, outputs: ModelOutputs, batch: Batch, threshold: float) -> list[Detections]:
        """Returns each image's detections, and the `queries` [N] that they came from."""
        return best_detections(outputs, self.box_frames(batch), self.family.scores, threshold)

    def build_criterion(self, settings: LossConfig) -> SetCriterion:
        """Returns the paper's criterion, with the weights of `settings`."""
        config = self.live_config()
        weights = {"loss_ce": 1.0}
        losses = ["labels", self.key, "cardinality"]
        if self.key == "boxes":
            weights |= {"loss_bbox": settings.bbox_loss_coef, "loss_giou": settings.giou_loss_coef}
        else:
            weights |= {"loss_line": settings.bbox_loss_coef}
        if config.masks:
            weights |= {"loss_mask": settings.mask_loss_coef, "loss_dice": settings.dice_loss_coef}
            losses.append("masks")
        if config.aux_loss:
            layers = range(config.dec_layers - 1)
            weights |= {f"{name}_{layer}": weight for layer in layers for name, weight in weights.items()}
        matcher = HungarianMatcher(settings.set_cost_class, settings.set_cost_bbox, settings.set_cost_giou)
        return SetCriterion(
            config.num_classes, matcher, weights, settings.eos_coef, losses, class_loss=settings.class_loss
        )

    def losses(self, batch: Batch, criterion: nn.Module, num_boxes: Tensor) -> dict[str, Tensor]:
        """Returns the criterion's losses, and their weighted sum as "loss"."""
        losses = criterion(self(self.normalised(batch)), batch.targets, num_boxes)
        return {"loss": cast(SetCriterion, criterion).total(losses), **losses}

    def backbone_body(self) -> nn.Module:
        """Returns the ResNet, or the user's module in its place."""
        return self.backbone.get_submodule("0.body")

    def pinned_to_fp32(self) -> list[nn.Module]:
        """Returns the class heads, and those for boxes or lines."""
        return [head for stage in self._stages() for head in (stage.class_embed, stage.coords_head())]

    def live_config(self) -> ModelConfig:
        """Returns the config with the class and query counts that the modules have now."""
        stages = self._stages()
        outermost = stages[0]
        innermost = stages[-1]
        num_classes = self.config.num_classes
        if isinstance(logits := getattr(outermost.class_embed, "out_features", None), int):
            num_classes += logits - self.family.scores.num_logits(num_classes)
        return self.config.changed(
            num_classes=num_classes, num_queries=len(innermost.query_embed.weight), aux_loss=outermost.aux_loss
        )

    def _stages(self) -> list["SetPredictor"]:
        """The models within this one that have heads of their own, outermost first."""
        return [part for part in self.modules() if isinstance(part, SetPredictor) and hasattr(part, "class_embed")]

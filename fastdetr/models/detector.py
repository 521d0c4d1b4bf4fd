"""What the trainer, the predictor and the weight files need from any model."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from fastdetr.config import LossConfig, ModelConfig
from fastdetr.models import storage
from fastdetr.nn.resnet import ResNet
from fastdetr.nn.stock import Checkpointable
from fastdetr.structures.batch import Batch
from fastdetr.structures.nested import NestedTensor


class Detector(nn.Module):
    """The base of all models. Its methods take a `Batch` of uint8 pixels; `forward` is each model's own."""

    config: ModelConfig
    key = "boxes"  # or "lines": the shapes that the model finds
    # True if `infer` and `losses` need only a batch's tensors and never wait for the device.
    replayable = False
    # True if an image's result is the same beside images of any other size.
    ignores_padding = False
    needs_proposals = False
    # The modules whose rows are classes, by name; and whether "no object" is their first or last class.
    class_heads: tuple[str, ...] = ()
    background_first = False

    def infer(self, batch: Batch) -> dict[str, Any]:
        raise NotImplementedError

    def decode(self, outputs: dict[str, Any], batch: Batch, threshold: float) -> list[dict[str, Tensor]]:
        """Per image, by falling score: scores, class indices as labels, and shapes in original pixels."""
        raise NotImplementedError

    def build_criterion(self, settings: LossConfig) -> nn.Module:
        return nn.Identity()

    def losses(self, batch: Batch, criterion: Any, num_boxes: Tensor) -> dict[str, Tensor]:
        """Scalars to log. The one to minimise is "loss"."""
        raise NotImplementedError

    def resnet(self) -> nn.Module:
        """The part that takes ImageNet weights under torchvision's keys."""
        raise NotImplementedError

    def by_class(self, rows: Tensor, classes: int) -> Tensor:
        """A view of a class head's weight or bias with one entry per class, background included."""
        return rows.unflatten(0, (classes, -1))

    def pinned_to_fp32(self) -> list[nn.Module]:
        return []

    def normalised(self, batch: Batch) -> NestedTensor:
        return batch.normalised(self.config.mean, self.config.std)

    def box_frames(self, batch: Batch) -> list[tuple[float, float]]:
        """Per image, the (height, width) in its original pixels that the model's coordinates are fractions of."""
        canvas = self.config.canvas
        if canvas is None:
            return list(batch.original_sizes)
        return [
            (original[0] * canvas[0] / resized[0], original[1] * canvas[1] / resized[1])
            for original, resized in zip(batch.original_sizes, batch.sizes or (), strict=True)
        ]

    def live_config(self) -> ModelConfig:
        """The config, corrected for any head that the user has replaced since."""
        return self.config

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes model.safetensors and config.json, which `from_pretrained` reads."""
        storage.write(folder, self.live_config(), self.state_dict())

    def set_activation_checkpointing(self, enabled: bool) -> None:
        for module in self.modules():
            if isinstance(module, Checkpointable):
                module.checkpointing = enabled

    def fix_for_inference(self, dtype: torch.dtype) -> None:
        """Folds and casts once, for running under autocast to `dtype`. The weights must not change afterwards."""
        self.eval().requires_grad_(False)
        pinned = {part for module in self.pinned_to_fp32() for part in module.modules()}
        for module in self.modules():
            if isinstance(module, ResNet):
                module.fix_weights(dtype)
            elif isinstance(module, nn.Linear | nn.MultiheadAttention) and module not in pinned:
                module.to(dtype)

"""What the trainer, the predictor and the weight files need from any model."""

import copy
import dataclasses
import os
import re
from typing import Any

import torch
from torch import Tensor, nn

from fastdetr.config import LossConfig, ModelConfig
from fastdetr.models import storage
from fastdetr.models.families import FAMILIES
from fastdetr.models.families.record import Family
from fastdetr.nn.resnet import ResNet
from fastdetr.nn.stock import Checkpointable
from fastdetr.structures.batch import Batch
from fastdetr.structures.nested import NestedTensor

ModelOutputs = dict[str, Any]  # tensors, and whatever else a model hands to its own `decode` or criterion
Detections = dict[str, Tensor]  # of one image


class Detector(nn.Module):
    """The base of all models. Its methods take a `Batch` of uint8 pixels; `forward` is each model's own.

    A family implements `infer`, `decode`, `losses` and `backbone_body`. The rest have defaults.
    """

    config: ModelConfig

    @property
    def family(self) -> Family:
        """The record of this kind of model."""
        return FAMILIES[self.config.architecture]

    @property
    def key(self) -> str:
        """The shapes that the model finds: "boxes" or "lines"."""
        return self.family.key

    @property
    def replayable(self) -> bool:
        """Whether `infer` needs only a batch's tensors and never waits for the device, as graphs ask."""
        return False

    @property
    def replayable_in_training(self) -> bool:
        """The same for `losses`, whose batches are then padded to a few sizes."""
        return self.replayable

    @property
    def may_leave_parameters_unused(self) -> bool:
        """Whether `losses` may give some parameter no gradient."""
        return False

    @property
    def ignores_padding(self) -> bool:
        """Whether an image's result is the same beside images of any other size."""
        return False

    @property
    def needs_proposals(self) -> bool:
        """Whether batches must come with region proposals."""
        return False

    def infer(self, batch: Batch) -> ModelOutputs:
        """Runs the network on a batch, and returns what `decode` needs. A replayable model returns only tensors."""
        raise NotImplementedError

    def decode(self, outputs: ModelOutputs, batch: Batch, threshold: float) -> list[Detections]:
        """Returns each image's N detections that score at least `threshold`, by falling score.

        They are `scores` [N], class indices as `labels` [N], and `boxes` or `lines` [N, 4] in the original pixels.
        """
        raise NotImplementedError

    def build_criterion(self, settings: LossConfig) -> nn.Module:
        """Returns the module that `losses` is given. A model that computes its own losses needs none."""
        return nn.Identity()

    def losses(self, batch: Batch, criterion: nn.Module, num_boxes: Tensor) -> dict[str, Tensor]:
        """Returns scalars to log, of which "loss" is minimised. `num_boxes` is the mean target count of a batch."""
        raise NotImplementedError

    def backbone_body(self) -> nn.Module:
        """Returns the part that takes ImageNet weights, and that `lr_backbone=0` freezes."""
        raise NotImplementedError

    def freeze_all_but_mask_head(self) -> None:
        """Leaves only the mask head to train."""
        raise ValueError(f"this {self.family.name} has no mask head to train on frozen weights")

    def is_class_head(self, key: str) -> bool:
        """Whether a key of the state dict is a weight or bias with rows for each class."""
        return re.search(self.family.class_heads, key.rpartition(".")[0]) is not None

    def by_class(self, key: str, rows: Tensor, num_classes: int) -> Tensor:
        """Returns a view [logits, ...] of a class head's tensor, in the order of the family's `scores`."""
        return rows.unflatten(0, (self.family.scores.num_logits(num_classes), -1))

    def by_query(self, rows: Tensor) -> Tensor:
        """Returns a view [..., rows, D] of a query embedding's tensor, in which further queries would come last."""
        return rows

    def finish_transfer(self, source: "Detector") -> None:
        """Takes from `source` what its class heads hold beside their classes' rows."""

    def exportable(self) -> "Detector":
        """Returns a copy in eval mode, in fp32 on the CPU, that an exporter can trace."""
        plain = copy.deepcopy(self).to("cpu", torch.float32)
        plain.fix_for_inference(torch.float32)
        return plain

    def key_in(self, source: "Detector", key: str) -> str | None:
        """Returns the key in `source` that one of this model's tensors starts from, or None for a new part."""
        return key

    def pinned_to_fp32(self) -> list[nn.Module]:
        """Returns the modules that run outside autocast, and so must keep fp32 weights."""
        return []

    def normalised(self, batch: Batch) -> NestedTensor:
        """Returns a batch's pixels as fp32 [B, 3, H, W], normalised as the config says, with their padding mask."""
        return batch.normalised(self.config.mean, self.config.std)

    def without_bucket_padding(self, batch: Batch) -> Batch:
        """The batch padded only as far as its largest image, for when the CUDA graph that it was padded for is gone."""
        if self.config.fixed_input_size is not None or batch.sizes is None:
            return batch
        height = max(height for height, _ in batch.sizes)
        width = max(width for _, width in batch.sizes)
        return dataclasses.replace(batch, pixels=batch.pixels[:, :, :height, :width])

    def box_frames(self, batch: Batch) -> list[tuple[float, float]]:
        """Returns for each image the (height, width), in its original pixels, that coordinates are fractions of."""
        canvas = self.config.canvas
        if canvas is None:
            return list(batch.original_sizes)
        return [
            (original[0] * canvas[0] / resized[0], original[1] * canvas[1] / resized[1])
            for original, resized in zip(batch.original_sizes, batch.sizes or (), strict=True)
        ]

    def live_config(self) -> ModelConfig:
        """Returns the config, corrected for any head that the user has replaced since."""
        return self.config

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes model.safetensors and config.json, which `from_pretrained` reads."""
        storage.write(folder, self.live_config(), self.state_dict())

    def set_activation_checkpointing(self, enabled: bool) -> None:
        """Makes the backward pass recompute activations, which saves memory and costs time."""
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

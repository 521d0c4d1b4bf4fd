"""A Detector around any of transformers' networks for object detection."""

import dataclasses
import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from fastdetr.config import LossConfig, ModelConfig
from fastdetr.integrations.detectors.capturing import capturable
from fastdetr.integrations.machinery.swapping import mix_in
from fastdetr.integrations.patch import patch
from fastdetr.models.detector import Detections, Detector, ModelOutputs
from fastdetr.models.network import build_network, network_of
from fastdetr.models.postprocess import best_detections
from fastdetr.models.set_predictor import Images
from fastdetr.reference.precision import at_least_fp32
from fastdetr.runtime.log import only_warnings
from fastdetr.structures.batch import Batch
from fastdetr.structures.nested import NestedTensor, as_nested

_PRIOR_SCORE = 0.01


class InFp32:
    """Runs a head outside autocast, since half precision would move boxes by whole pixels."""

    def forward(self, *tensors: Tensor) -> Tensor:
        """Takes the host's arguments, and returns its result."""
        with torch.autocast(tensors[0].device.type, enabled=False):
            return super().forward(*map(at_least_fp32, tensors))  # type: ignore[misc]


class TransformersDetector(Detector):
    """Holds transformers' model, patched, as `network`. Its losses are that model's own."""

    _checkpoints = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.record = network_of(config.architecture)
        self.network = build_network(config)
        self.backbone_body().requires_grad_(True)  # some are built frozen, and `lr_backbone` is what decides
        self.pin_to_fp32()
        with only_warnings():
            patch(self.network)
        if self.family.scores.activation == "sigmoid":
            # As in the papers. From a higher score, the background's loss swamps a new class's first steps.
            for name, parameter in self.named_parameters():
                if self.is_class_head(name) and name.endswith(".bias"):
                    parameter.detach().fill_(math.log(_PRIOR_SCORE / (1 - _PRIOR_SCORE)))

    def pin_to_fp32(self) -> None:
        """Takes the class and box heads out of autocast."""
        for name, module in self.named_modules():
            is_class_head = isinstance(module, nn.Linear) and self.is_class_head(f"{name}.weight")
            is_box_head = re.search(self.record.box_heads, name) and not list(module.children())
            if is_class_head or is_box_head:
                mix_in(module, InFp32)

    @property
    def ignores_padding(self) -> bool:
        """transformers' networks see their padding, so this holds only if all inputs have one size."""
        return self.config.fixed_input_size is not None

    @property
    def replayable(self) -> bool:
        """See `capturable`."""
        return True

    @property
    def replayable_in_training(self) -> bool:
        """The network's loss takes each image's targets in tensors of their own."""
        return False

    @property
    def may_leave_parameters_unused(self) -> bool:
        """A backbone's mask token is one, and so are the earlier heads without auxiliary losses."""
        return True

    def forward(self, samples: Images) -> ModelOutputs:
        """Returns `pred_logits` [B, Q, C], and `pred_boxes` [B, Q, 4] as (cx, cy, w, h) in fractions."""
        outputs = self.network(**self.network_inputs(as_nested(samples)))
        return {"pred_logits": outputs.logits, "pred_boxes": outputs.pred_boxes}

    def infer(self, batch: Batch) -> ModelOutputs:
        """Returns the last layer's predictions."""
        with capturable(self, batch.pixels.device):
            return self(self.normalised(batch))

    def decode(self, outputs: ModelOutputs, batch: Batch, threshold: float) -> list[Detections]:
        """Returns each image's detections, and the `queries` [N] that they came from."""
        return best_detections(outputs, self.box_frames(batch), self.family.scores, threshold, self.config.top_k)

    def build_criterion(self, settings: LossConfig) -> nn.Module:
        """The network has its own, so `settings` must be the defaults."""
        for field in dataclasses.fields(LossConfig):
            if getattr(settings, field.name) != field.default:
                raise ValueError(
                    f"{field.name} cannot be set for a {self.family.name} model; "
                    "its losses follow transformers' settings in its config.json"
                )
        return nn.Identity()

    def losses(self, batch: Batch, criterion: nn.Module, num_boxes: Tensor) -> dict[str, Tensor]:
        """Returns the network's losses, which it divides by the batch's own number of targets."""
        labels = [{"class_labels": target["labels"], "boxes": target["boxes"]} for target in batch.target_dicts()]
        outputs = self.network(**self.network_inputs(self.normalised(batch)), labels=labels)
        return {"loss": outputs.loss, **outputs.loss_dict}

    def network_inputs(self, images: NestedTensor) -> dict[str, Any]:
        """Returns the network's arguments, or raises a ValueError if it cannot take images of this size."""
        self._check_size(*images.tensors.shape[2:])
        if images.mask is None or not self.record.takes_mask:
            return {"pixel_values": images.tensors}
        return {"pixel_values": images.tensors, "pixel_mask": (~images.mask).long()}

    def size_multiple(self) -> int:
        """Returns what an input's height and width must be multiples of."""
        return 1

    def proposal_strides(self) -> list[float]:
        """Returns the strides of the feature maps whose pixels the queries are chosen from, if there are such."""
        return []

    def backbone_body(self) -> nn.Module:
        """Returns the network's backbone."""
        return self.network.get_submodule(self.record.backbone)

    def pinned_to_fp32(self) -> list[nn.Module]:
        """Returns the layers of the class and box heads."""
        return [module for module in self.modules() if isinstance(module, InFp32)]

    def set_activation_checkpointing(self, enabled: bool) -> None:
        """Uses transformers' own, which only some of its networks have."""
        if enabled and not self.network.supports_gradient_checkpointing:
            raise ValueError(f"transformers has no activation checkpointing for {self.family.name}")
        if enabled:
            self.network.gradient_checkpointing_enable({"use_reentrant": False})
        elif self._checkpoints:
            self.network.gradient_checkpointing_disable()
        self._checkpoints = enabled

    def exportable(self) -> "TransformersDetector":
        """Returns a copy in eval mode whose network is as transformers builds it."""
        plain = object.__new__(type(self))
        Detector.__init__(plain)
        plain.config = self.config
        plain.record = self.record
        plain.network = build_network(self.config)
        plain.load_state_dict(self.state_dict())
        return plain.eval().requires_grad_(False)

    def _check_size(self, height: int, width: int) -> None:
        multiple = self.size_multiple()
        if multiple > 1 and (height % multiple or width % multiple):
            raise ValueError(
                f"this {self.family.name} needs sides that are multiples of {multiple}, and its images are prepared "
                f"as {width}x{height}; choose another image_size"
            )
        pixels = [int(height / stride) * int(width / stride) for stride in self.proposal_strides()]
        if pixels and sum(pixels) < self.config.num_queries:
            raise ValueError(
                f"at {width}x{height} this {self.family.name} has only {sum(pixels)} places to choose its "
                f"{self.config.num_queries} queries from; raise image_size or lower num_queries"
            )

"""DETR with its mask head, for instance and panoptic segmentation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdetr.config import ModelConfig
from fastdetr.models.detr import DETR, SetPredictor
from fastdetr.models.postprocess import binary_masks, panoptic_segments
from fastdetr.nn.mask_head import AttentionMaps, MaskHead
from fastdetr.runtime.devices import autocast
from fastdetr.structures.batch import Batch
from fastdetr.structures.nested import as_nested, enclosing_sizes

# As in the original: less confident queries spoil the per-pixel vote.
PANOPTIC_THRESHOLD = 0.85


class DETRsegm(SetPredictor):
    class_heads = ("detr.class_embed",)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.detr = DETR(config, levels=(0, 1, 2, 3))
        self.bbox_attention = AttentionMaps(config.hidden_dim, config.nheads)
        self.mask_head = MaskHead(config.hidden_dim, config.nheads, self.detr.backbone.channels[2::-1])

    def forward(self, samples: Any, *, lazy_masks: bool = False) -> dict[str, Any]:
        """Adds `pred_masks` [B, Q, H/4, W/4] and each image's own part of it, `mask_sizes`. With
        `lazy_masks` it adds `mask_source(image, queries)` instead, which computes only what is asked."""
        samples = as_nested(samples)
        features = self.detr.backbone.features(samples)
        decoded, memory, projected = self.detr.transform(features[-1], self.detr.backbone[1](features[-1]))
        sizes: Any = samples.sizes or [samples.tensors.shape[2:]] * len(memory)
        if samples.mask is not None and samples.sizes is None:
            sizes = enclosing_sizes(samples.mask).tolist()
        strides = self.detr.backbone[0].body.strides
        hidden = features[-1].mask
        # The source may be called after the caller's autocast has ended.
        dtype = projected.dtype if projected.dtype != decoded.dtype else torch.float32

        def own(grid: Tensor, image: int, level: int) -> Tensor:
            height, width = (-(-length // strides[level]) for length in sizes[image])
            return (
                grid[image : image + 1, ..., :height, :width]
                if self.config.isolate_padding
                else grid[image : image + 1]
            )

        def mask_source(image: int, queries: Tensor) -> Tensor:
            laterals = [own(features[level].tensors, image, level) for level in (2, 1, 0)]
            if len(queries) == 0:
                return memory.new_zeros(0, *laterals[-1].shape[2:])
            with autocast(memory.device, dtype):
                padding = None if hidden is None else own(hidden, image, 3)[0]
                maps = self.bbox_attention(decoded[-1, image, queries], own(memory, image, 3)[0], padding)
                masks = self.mask_head(own(projected, image, 3), maps, laterals)
            return masks

        outputs = self.detr.heads(decoded)
        own_sizes = [tuple(-(-length // strides[0]) for length in size) for size in sizes]

        def unpadded_masks(image: int, queries: Tensor) -> Tensor:
            height, width = own_sizes[image]
            return mask_source(image, queries)[:, :height, :width]

        if lazy_masks:
            return outputs | {"mask_source": unpadded_masks}
        masks = [
            mask_source(image, torch.arange(decoded.shape[2], device=memory.device)) for image in range(len(memory))
        ]
        height, width = features[0].tensors.shape[2:]
        padded = torch.stack([F.pad(mask, (0, width - mask.shape[2], 0, height - mask.shape[1])) for mask in masks])
        return outputs | {"pred_masks": padded, "mask_sizes": own_sizes}

    def infer(self, batch: Batch) -> dict[str, Any]:
        return self(self.normalised(batch), lazy_masks=True)

    def decode(self, outputs: dict[str, Any], batch: Batch, threshold: float) -> list[dict[str, Tensor]]:
        """Adds boolean `masks`. A panoptic model gives one result per segment, and they do not overlap."""
        stuff = self.config.stuff_classes
        results = super().decode(outputs, batch, threshold)
        for image, result in enumerate(results):
            sizes = (batch.sizes or [])[image], batch.original_sizes[image]
            logits = outputs["mask_source"](image, result["queries"])
            if stuff is None:
                result["masks"] = binary_masks(logits, *sizes)
                continue
            is_thing = {label: label not in stuff for label in range(self.config.num_classes)}
            segments, leaders = panoptic_segments(logits, result["labels"].tolist(), is_thing, *sizes)
            result.update({name: values[leaders] for name, values in result.items()})
            result["masks"] = segments == torch.arange(len(leaders), device=segments.device)[:, None, None]
        return results

    def losses(self, batch: Batch, criterion: Any, num_boxes: Tensor) -> dict[str, Tensor]:
        losses = criterion(self.infer(batch), batch.target_dicts(), num_boxes)
        return {"loss": criterion.total(losses), **losses}

    def resnet(self) -> nn.Module:
        return self.detr.resnet()

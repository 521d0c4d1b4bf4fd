"""DETR with its mask head, for instance and panoptic segmentation."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdetr.config import ModelConfig, Size
from fastdetr.losses.criterion import SetCriterion
from fastdetr.models.detector import Detections, Detector, ModelOutputs
from fastdetr.models.detr import DETR
from fastdetr.models.postprocess import binary_masks, panoptic_segments
from fastdetr.models.set_predictor import Images, SetPredictor
from fastdetr.nn.mask_head import AttentionMaps, MaskHead
from fastdetr.nn.resnet import ResNet
from fastdetr.runtime.devices import autocast
from fastdetr.structures.batch import Batch
from fastdetr.structures.nested import NestedTensor, as_nested, enclosing_sizes

# As in the original: less confident queries spoil the per-pixel vote.
PANOPTIC_THRESHOLD = 0.85


class DETRsegm(SetPredictor):
    """A DETR, under `detr`, with a head that draws a mask for each query."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.detr = DETR(config, levels=(0, 1, 2, 3))
        self.bbox_attention = AttentionMaps(config.hidden_dim, config.nheads)
        self.mask_head = MaskHead(config.hidden_dim, config.nheads, self.detr.backbone.channels[2::-1])

    def forward(self, samples: Images, *, lazy_masks: bool = False) -> ModelOutputs:
        """Returns DETR's outputs, with logits `pred_masks` [B, Q, H/4, W/4] and each image's part, `mask_sizes`.

        Without `isolate_padding` there is no `mask_sizes`, so the losses count the padding as the original's do.
        With `lazy_masks` it adds `mask_source(image, queries)` in their place, which computes only what is asked.
        """
        samples = as_nested(samples)
        features = self.detr.backbone.features(samples)
        decoded, memory, projected = self.detr.transform(features[-1], self.detr.backbone[1](features[-1]))
        sizes = _image_sizes(samples)
        strides = cast(ResNet, self.backbone_body()).strides
        padding_mask = features[-1].mask
        # The source may be called after the caller's autocast has ended.
        dtype = projected.dtype if projected.dtype != decoded.dtype else torch.float32

        def own_part(grid: Tensor, image: int, level: int) -> Tensor:
            if not self.config.isolate_padding:
                return grid[image : image + 1]
            height, width = _size_at(sizes[image], strides[level])
            return grid[image : image + 1, ..., :height, :width]

        def masks_for(image: int, queries: Tensor) -> Tensor:
            laterals = [own_part(features[level].tensors, image, level) for level in (2, 1, 0)]
            if len(queries) == 0:
                return memory.new_zeros(0, *laterals[-1].shape[2:])
            with autocast(memory.device, dtype):
                padding = None if padding_mask is None else own_part(padding_mask, image, 3)[0]
                maps = self.bbox_attention(decoded[-1, image, queries], own_part(memory, image, 3)[0], padding)
                return self.mask_head(own_part(projected, image, 3), maps, laterals)

        outputs = self.detr.heads(decoded)
        mask_sizes = [_size_at(size, strides[0]) for size in sizes]

        def unpadded_masks_for(image: int, queries: Tensor) -> Tensor:
            height, width = mask_sizes[image]
            return masks_for(image, queries)[:, :height, :width]

        if lazy_masks:
            return outputs | {"mask_source": unpadded_masks_for}
        all_queries = torch.arange(decoded.shape[2], device=memory.device)
        masks = [masks_for(image, all_queries) for image in range(len(sizes))]
        if not self.config.isolate_padding:
            return outputs | {"pred_masks": torch.stack(masks)}
        height, width = features[0].tensors.shape[2:]
        padded = torch.stack([F.pad(mask, (0, width - mask.shape[2], 0, height - mask.shape[1])) for mask in masks])
        return outputs | {"pred_masks": padded, "mask_sizes": mask_sizes}

    def infer(self, batch: Batch) -> ModelOutputs:
        """Returns the predictions, with masks that are computed only when they are asked for."""
        return self(self.normalised(batch), lazy_masks=True)

    def decode(self, outputs: ModelOutputs, batch: Batch, threshold: float) -> list[Detections]:
        """Adds boolean `masks` [N, H, W]. A panoptic model gives one result per segment, and they do not overlap."""
        assert batch.sizes is not None
        stuff = self.config.stuff_classes
        results = super().decode(outputs, batch, threshold)
        for image, result in enumerate(results):
            input_size = batch.sizes[image]
            size = batch.original_sizes[image]
            logits = outputs["mask_source"](image, result["queries"])
            if stuff is None:
                result["masks"] = binary_masks(logits, input_size, size)
                continue
            is_thing = {label: label not in stuff for label in range(self.config.num_classes)}
            segments, leaders = panoptic_segments(logits, result["labels"].tolist(), is_thing, input_size, size)
            result.update({name: values[leaders] for name, values in result.items()})
            result["masks"] = segments == torch.arange(len(leaders), device=segments.device)[:, None, None]
        return results

    def losses(self, batch: Batch, criterion: nn.Module, num_boxes: Tensor) -> dict[str, Tensor]:
        """Returns the criterion's losses, for which only the matched queries' masks are computed."""
        losses = criterion(self.infer(batch), batch.target_dicts(), num_boxes)
        return {"loss": cast(SetCriterion, criterion).total(losses), **losses}

    def backbone_body(self) -> nn.Module:
        """Returns the ResNet."""
        return self.detr.backbone_body()

    def freeze_all_but_mask_head(self) -> None:
        """Freezes the DETR."""
        self.detr.requires_grad_(False)

    def key_in(self, source: Detector, key: str) -> str | None:
        """From a model without masks, only the DETR has anything to start from."""
        if source.config.masks:
            return key
        return key.removeprefix("detr.") if key.startswith("detr.") else None


def _image_sizes(samples: NestedTensor) -> list[Size]:
    if samples.sizes is not None:
        return samples.sizes
    if samples.mask is not None:
        return [(height, width) for height, width in enclosing_sizes(samples.mask).tolist()]
    count, _, height, width = samples.tensors.shape
    return [(height, width)] * count


def _size_at(size: Size, stride: int) -> Size:
    """The size of an image's feature map."""
    height, width = size
    return (height + stride - 1) // stride, (width + stride - 1) // stride

"""The detectors that DETR is judged against. torchvision supplies the networks, NMS and RoI pooling."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork, RPNHead
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign, roi_align, roi_pool
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from fastdetr.config import ModelConfig
from fastdetr.losses.anchors import FusedAnchorAssignment, FusedRetinaNetLoss
from fastdetr.models.detector import Detector
from fastdetr.nn.resnet import ResNet
from fastdetr.structures.batch import Batch
from fastdetr.structures.boxes import corners

_POOLED, _STRIDE = 7, 16
_REGIONS_PER_STEP = 64


class _Baseline(Detector):
    """torchvision's classes count from 1, after the background, and its boxes are pixel corners."""

    backbone: Any

    def run(self, images: ImageList, batch: Batch, targets: Any) -> tuple[Any, dict[str, Tensor]]:
        """Detections without targets, and losses with them."""
        raise NotImplementedError

    def infer(self, batch: Batch) -> dict[str, Any]:
        return {"detections": self.run(self._image_list(batch), batch, None)[0]}

    def decode(self, outputs: dict[str, Any], batch: Batch, threshold: float) -> list[dict[str, Tensor]]:
        results = []
        for found, (h, w), (height, width) in zip(
            outputs["detections"], batch.sizes or [], batch.original_sizes, strict=True
        ):
            kept = (found["scores"] >= threshold) & (found["labels"] > 0)
            boxes = found["boxes"][kept].float()
            scale = boxes.new_tensor([width / w, height / h] * 2)
            results.append(
                {"scores": found["scores"][kept].float(), "labels": found["labels"][kept] - 1, "boxes": boxes * scale}
            )
        return results

    def losses(self, batch: Batch, criterion: Any, num_boxes: Tensor) -> dict[str, Tensor]:
        targets = []
        for target, size in zip(batch.target_dicts(), batch.sizes or (), strict=True):
            height, width = self.config.canvas or size
            x1, y1, x2, y2 = torch.cat(corners(target["boxes"].T))
            boxes = torch.stack([x1 * width, y1 * height, x2 * width, y2 * height], dim=1)
            targets.append({"labels": target["labels"] + 1, "boxes": boxes})
        losses = self.run(self._image_list(batch), batch, targets)[1]
        return {"loss": torch.stack(list(losses.values())).sum(), **losses}

    def backbone_body(self) -> nn.Module:
        return self.backbone.body

    def pinned_to_fp32(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, FastRCNNPredictor)]

    def _image_list(self, batch: Batch) -> ImageList:
        images = self.normalised(batch).tensors
        return ImageList(F.pad(images, (0, -images.shape[3] % 32, 0, -images.shape[2] % 32)), batch.sizes)


def _pyramid(config: ModelConfig, **options: Any) -> nn.Module:
    def norm(channels: int) -> nn.Module:
        return FrozenBatchNorm2d(channels, config.norm_eps)

    return resnet_fpn_backbone(backbone_name=config.backbone, weights=None, norm_layer=norm, **options)


def _settings(config: ModelConfig) -> dict[str, Any]:
    sizes = {"min_size": config.image_size, "max_size": config.max_size}
    return {"num_classes": config.num_classes + 1, "image_mean": config.mean, "image_std": config.std, **sizes}


class _ProposalNetwork(FusedAnchorAssignment, RegionProposalNetwork):
    pass


class _Fp32Anchors(AnchorGenerator):
    """torchvision's anchors take the features' dtype, and bf16 moves most of them by whole pixels."""

    def forward(self, images: ImageList, features: list[Tensor]) -> list[Tensor]:
        return super().forward(images, [grid[:, :0].float() for grid in features])


class _Fp32ProposalHead(RPNHead):
    """torchvision decodes boxes in the dtype of their offsets."""

    def forward(self, features: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        objectness, offsets = super().forward(features)
        return [level.float() for level in objectness], [level.float() for level in offsets]


class _Fp32RegionHeads(FastRCNNPredictor):
    """Classes and box offsets outside autocast, for the same reason."""

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(features.device.type, enabled=False):
            return super().forward(features.to(self.cls_score.weight.dtype))


class FasterRCNN(_Baseline, detection.FasterRCNN):
    rpn: Any
    roi_heads: Any

    def __init__(self, config: ModelConfig) -> None:
        detection.FasterRCNN.__init__(
            self, _pyramid(config), **_settings(config), box_detections_per_img=config.num_queries
        )
        self.config = config
        self.rpn.__class__ = _ProposalNetwork
        self.rpn.anchor_generator.__class__ = _Fp32Anchors
        self.rpn.head.__class__ = _Fp32ProposalHead
        self.roi_heads.box_predictor.__class__ = _Fp32RegionHeads

    def run(self, images: ImageList, batch: Batch, targets: Any) -> tuple[Any, dict[str, Tensor]]:
        features = self.backbone(images.tensors)
        proposals, proposal_losses = self.rpn(images, features, targets)
        detections, losses = self.roi_heads(features, proposals, images.image_sizes, targets)
        return detections, losses | proposal_losses


class RetinaNet(_Baseline, FusedRetinaNetLoss, detection.RetinaNet):
    anchor_generator: Any
    postprocess_detections: Any

    def __init__(self, config: ModelConfig) -> None:
        backbone = _pyramid(config, returned_layers=[2, 3, 4], extra_blocks=LastLevelP6P7(256, 256))
        detection.RetinaNet.__init__(
            self, backbone, **_settings(config), detections_per_img=max(300, config.num_queries)
        )
        self.config = config
        self.anchor_generator.__class__ = _Fp32Anchors

    def by_class(self, key: str, rows: Tensor, num_classes: int) -> Tensor:
        """Its rows go anchor by anchor, with all classes for each."""
        return rows.unflatten(0, (-1, self.family.scores.num_logits(num_classes))).transpose(0, 1)

    def run(self, images: ImageList, batch: Batch, targets: Any) -> tuple[Any, dict[str, Tensor]]:
        features = list(self.backbone(images.tensors).values())
        outputs = self.head(features)
        anchors = self.anchor_generator(images, features)
        if targets is not None:
            return None, self.compute_loss(targets, outputs, anchors)
        per_level = [grid[0, 0].numel() * self.anchor_generator.num_anchors_per_location()[0] for grid in features]
        by_level = {name: values.float().split(per_level, 1) for name, values in outputs.items()}
        return self.postprocess_detections(by_level, [own.split(per_level) for own in anchors], images.image_sizes), {}


class _RegionPool(MultiScaleRoIAlign):
    """RoIHeads insists on this base class. The "features" it is given are a function of the regions."""

    def forward(self, features: Any, regions: list[Tensor], sizes: Any) -> Tensor:
        return features(regions)


class FastRCNN(_Baseline):
    """One backbone pass per image, and RoI pooling of selective-search proposals from layer3."""

    needs_proposals = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.backbone = config, ResNet(config.backbone, dilation=False, stages=3)
        self.roi_heads = RoIHeads(
            _RegionPool(["0"], _POOLED, 0),
            TwoMLPHead(self.backbone.channels[-1] * _POOLED**2, 1024),
            _Fp32RegionHeads(1024, config.num_classes + 1),
            fg_iou_thresh=0.5,
            bg_iou_thresh=0.5,
            batch_size_per_image=128,
            positive_fraction=0.25,
            bbox_reg_weights=None,
            score_thresh=0.05,
            nms_thresh=0.3,
            detections_per_img=config.num_queries,
        )

    def pooled(self, images: Tensor, regions: list[Tensor]) -> Tensor:
        return roi_pool(self.backbone(images)[-1].float(), regions, _POOLED, 1 / _STRIDE)

    def run(self, images: ImageList, batch: Batch, targets: Any) -> tuple[Any, dict[str, Tensor]]:
        return self.roi_heads(
            lambda regions: self.pooled(images.tensors, regions), batch.extras["proposals"], images.image_sizes, targets
        )

    def backbone_body(self) -> nn.Module:
        return self.backbone


class RCNN(FastRCNN):
    """One backbone pass per region, warped to 112 x 112 so that layer3 is as large as the pooled map."""

    def pooled(self, images: Tensor, regions: list[Tensor]) -> Tensor:
        warped = roi_align(images, regions, _POOLED * _STRIDE, sampling_ratio=2, aligned=True)
        foldings = self.backbone.fold()
        return torch.cat([self.backbone(part, None, foldings)[-1] for part in warped.split(_REGIONS_PER_STEP)])

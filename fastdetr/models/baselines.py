"""The detectors that DETR is judged against. torchvision supplies the networks, NMS and RoI pooling."""

import functools
from collections.abc import Callable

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

from fastdetr.config import Fields, ModelConfig, Size
from fastdetr.losses.anchors import FusedAnchorAssignment, FusedRetinaNetLoss
from fastdetr.models.detector import Detections, Detector, ModelOutputs
from fastdetr.nn.resnet import ResNet
from fastdetr.structures.batch import Batch
from fastdetr.structures.boxes import corners

Target = dict[str, Tensor]
# As torchvision gives them: each image's detections if there are no targets, and otherwise the losses.
Results = tuple[list[Detections], dict[str, Tensor]]
_POOLED = 7  # the side of a region's feature map
_STRIDE = 16  # of layer3
_COARSEST_STRIDE = 32
_REGIONS_PER_STEP = 64


class _Baseline(Detector):
    """torchvision's classes count from 1, after the background, and its boxes are pixel corners."""

    backbone: nn.Module

    def _run(self, images: ImageList, batch: Batch, targets: list[Target] | None) -> Results:
        raise NotImplementedError

    def infer(self, batch: Batch) -> ModelOutputs:
        """Returns torchvision's detections, in pixels of the resized images."""
        detections, _ = self._run(self._image_list(batch), batch, targets=None)
        return {"detections": detections}

    def decode(self, outputs: ModelOutputs, batch: Batch, threshold: float) -> list[Detections]:
        """Returns each image's detections, in its original pixels and with labels from 0."""
        assert batch.sizes is not None
        results = []
        for image, found in enumerate(outputs["detections"]):
            seen_height, seen_width = batch.sizes[image]
            height, width = batch.original_sizes[image]
            kept = (found["scores"] >= threshold) & (found["labels"] > 0)
            boxes = found["boxes"][kept].float()
            scale = boxes.new_tensor([width / seen_width, height / seen_height] * 2)
            results.append(
                {"scores": found["scores"][kept].float(), "labels": found["labels"][kept] - 1, "boxes": boxes * scale}
            )
        return results

    def losses(self, batch: Batch, criterion: nn.Module, num_boxes: Tensor) -> dict[str, Tensor]:
        """Returns torchvision's losses, and their sum as "loss"."""
        targets = []
        for target, size in zip(batch.target_dicts(), batch.sizes or (), strict=True):
            height, width = self.config.canvas or size
            x1, y1, x2, y2 = torch.cat(corners(target["boxes"].T))
            boxes = torch.stack([x1 * width, y1 * height, x2 * width, y2 * height], dim=1)
            targets.append({"labels": target["labels"] + 1, "boxes": boxes})
        _, losses = self._run(self._image_list(batch), batch, targets)
        return {"loss": torch.stack(list(losses.values())).sum(), **losses}

    def backbone_body(self) -> nn.Module:
        """Returns the ResNet under the feature pyramid."""
        return self.backbone.get_submodule("body")

    def pinned_to_fp32(self) -> list[nn.Module]:
        """Returns the heads that classify regions and refine their boxes."""
        return [module for module in self.modules() if isinstance(module, FastRCNNPredictor)]

    def _image_list(self, batch: Batch) -> ImageList:
        images = self.normalised(batch).tensors
        height, width = images.shape[2:]
        return ImageList(F.pad(images, (0, -width % _COARSEST_STRIDE, 0, -height % _COARSEST_STRIDE)), batch.sizes)


def _pyramid(config: ModelConfig, **options: object) -> nn.Module:
    def norm(channels: int) -> nn.Module:
        return FrozenBatchNorm2d(channels, config.norm_eps)

    return resnet_fpn_backbone(backbone_name=config.backbone, weights=None, norm_layer=norm, **options)


def _settings(config: ModelConfig) -> Fields:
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
    """torchvision's Faster R-CNN on a ResNet FPN, with our anchor assignment."""

    rpn: RegionProposalNetwork
    roi_heads: RoIHeads

    def __init__(self, config: ModelConfig) -> None:
        detection.FasterRCNN.__init__(
            self, _pyramid(config), **_settings(config), box_detections_per_img=config.num_queries
        )
        self.config = config
        self.rpn.__class__ = _ProposalNetwork
        self.rpn.anchor_generator.__class__ = _Fp32Anchors
        self.rpn.head.__class__ = _Fp32ProposalHead
        self.roi_heads.box_predictor.__class__ = _Fp32RegionHeads

    def _run(self, images: ImageList, batch: Batch, targets: list[Target] | None) -> Results:
        features = self.backbone(images.tensors)
        proposals, proposal_losses = self.rpn(images, features, targets)
        detections, losses = self.roi_heads(features, proposals, images.image_sizes, targets)
        return detections, losses | proposal_losses


class RetinaNet(_Baseline, FusedRetinaNetLoss, detection.RetinaNet):
    """torchvision's RetinaNet on a ResNet FPN, with our anchor assignment and focal loss."""

    anchor_generator: AnchorGenerator
    postprocess_detections: Callable[..., list[Detections]]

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

    def _run(self, images: ImageList, batch: Batch, targets: list[Target] | None) -> Results:
        features = list(self.backbone(images.tensors).values())
        outputs = self.head(features)
        anchors = self.anchor_generator(images, features)
        if targets is not None:
            return [], self.compute_loss(targets, outputs, anchors)
        per_location = self.anchor_generator.num_anchors_per_location()[0]
        per_level = [grid.shape[2] * grid.shape[3] * per_location for grid in features]
        by_level = {name: values.float().split(per_level, 1) for name, values in outputs.items()}
        anchors_by_level = [own.split(per_level) for own in anchors]
        return self.postprocess_detections(by_level, anchors_by_level, images.image_sizes), {}


class _RegionPool(MultiScaleRoIAlign):
    """RoIHeads insists on this base class. The "features" it is given are a function of the regions."""

    def forward(self, features: Callable[[list[Tensor]], Tensor], regions: list[Tensor], sizes: list[Size]) -> Tensor:
        return features(regions)


class FastRCNN(_Baseline):
    """One backbone pass per image, and RoI pooling of selective-search proposals from layer3."""

    backbone: ResNet

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.backbone = ResNet(config.backbone, dilation=False, stages=3)
        self.roi_heads = RoIHeads(
            box_roi_pool=_RegionPool(["0"], output_size=_POOLED, sampling_ratio=0),
            box_head=TwoMLPHead(self.backbone.channels[-1] * _POOLED**2, 1024),
            box_predictor=_Fp32RegionHeads(1024, config.num_classes + 1),
            fg_iou_thresh=0.5,
            bg_iou_thresh=0.5,
            batch_size_per_image=128,
            positive_fraction=0.25,
            bbox_reg_weights=None,
            score_thresh=0.05,
            nms_thresh=0.3,
            detections_per_img=config.num_queries,
        )

    @property
    def needs_proposals(self) -> bool:
        """It has no proposal network."""
        return True

    def _pooled(self, images: Tensor, regions: list[Tensor]) -> Tensor:
        return roi_pool(self.backbone(images)[-1].float(), regions, _POOLED, 1 / _STRIDE)

    def _run(self, images: ImageList, batch: Batch, targets: list[Target] | None) -> Results:
        features = functools.partial(self._pooled, images.tensors)
        return self.roi_heads(features, batch.extras["proposals"], images.image_sizes, targets)

    def backbone_body(self) -> nn.Module:
        """Returns the ResNet."""
        return self.backbone


class RCNN(FastRCNN):
    """One backbone pass per region, warped to 112 x 112 so that layer3 is as large as the pooled map."""

    def _pooled(self, images: Tensor, regions: list[Tensor]) -> Tensor:
        warped = roi_align(images, regions, _POOLED * _STRIDE, sampling_ratio=2, aligned=True)
        foldings = self.backbone.fold()
        return torch.cat([self.backbone(part, None, foldings)[-1] for part in warped.split(_REGIONS_PER_STEP)])

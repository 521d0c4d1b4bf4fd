"""State dicts of torchvision's Faster R-CNN and RetinaNet with a ResNet FPN."""

from pathlib import Path

from fastdetr.config import ModelConfig
from fastdetr.weights.original import coco_names, resnet_name
from fastdetr.weights.tensors import State

# The class head's bias, and its entries per class.
_HEADS = {
    "faster_rcnn": ("roi_heads.box_predictor.cls_score.bias", 1),
    "retinanet": ("head.classification_head.cls_logits.bias", 9),
}
# torchvision's COCO_V1 files were trained with no epsilon in their BatchNorm.
_WITHOUT_EPSILON = ("coco-258fb6c6", "coco-eeacb38b")


def recognises(state: State) -> bool:
    return any(key.startswith("backbone.fpn.") for key in state) and any(key in state for key, _ in _HEADS.values())


def read(state: State, path: Path) -> ModelConfig:
    architecture, (key, per_class) = next(entry for entry in _HEADS.items() if entry[1][0] in state)
    classes = len(state[key]) // per_class - 1
    names = coco_names()[1:]
    return ModelConfig(
        architecture=architecture,
        backbone=resnet_name(state),
        norm_eps=0.0 if path.stem.endswith(_WITHOUT_EPSILON) else ModelConfig.norm_eps,
        num_classes=classes,
        class_ids=list(range(1, classes + 1)),
        class_names=names if classes == len(names) else None,
    )

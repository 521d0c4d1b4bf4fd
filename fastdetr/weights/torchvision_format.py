"""State dicts of torchvision's Faster R-CNN and RetinaNet with a ResNet FPN."""

from typing import NamedTuple

from fastdetr.config import Fields, ModelConfig
from fastdetr.weights.inferred import coco_names, resnet_name
from fastdetr.weights.source import WeightSource
from fastdetr.weights.tensors import State


class _ClassHead(NamedTuple):
    bias: str
    entries_per_class: int


_HEADS = {
    "faster_rcnn": _ClassHead("roi_heads.box_predictor.cls_score.bias", entries_per_class=1),
    "retinanet": _ClassHead("head.classification_head.cls_logits.bias", entries_per_class=9),
}
# torchvision's COCO_V1 files were trained with no epsilon in their BatchNorm.
_WITHOUT_EPSILON = ("coco-258fb6c6", "coco-eeacb38b")


def family_of(source: WeightSource) -> str | None:
    """Returns which of the two detectors a file holds, if either."""
    if not any(key.startswith("backbone.fpn.") for key in source.state):
        return None
    return next((name for name, head in _HEADS.items() if head.bias in source.state), None)


def read(source: WeightSource, overrides: Fields) -> tuple[ModelConfig, State]:
    """Returns a file's config and tensors. Its labels count from 1, and 90 classes are taken for COCO's."""
    architecture = str(family_of(source))
    head = _HEADS[architecture]
    classes = len(source.state[head.bias]) // head.entries_per_class - 1
    names = coco_names()[1:]
    config = ModelConfig(
        architecture=architecture,
        backbone=resnet_name(source.state),
        norm_eps=0.0 if source.path.stem.endswith(_WITHOUT_EPSILON) else ModelConfig.norm_eps,
        num_classes=classes,
        class_ids=list(range(1, classes + 1)),
        class_names=names if classes == len(names) else None,
    )
    return config, source.state

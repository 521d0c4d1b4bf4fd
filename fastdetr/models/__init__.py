"""The detectors, by the name that `ModelConfig.architecture` gives them."""

import importlib

from torch import nn

from fastdetr.config import ModelConfig
from fastdetr.models.detector import Detector

_CLASSES = {
    "detr": "detr.DETR",
    "letr_coarse": "letr.CoarseLETR",
    "letr_fine": "letr.FineLETR",
    "faster_rcnn": "baselines.FasterRCNN",
    "retinanet": "baselines.RetinaNet",
    "fast_rcnn": "baselines.FastRCNN",
    "rcnn": "baselines.RCNN",
}


def build(config: ModelConfig, backbone: nn.Module | None = None) -> Detector:
    """With random weights. `backbone` replaces a DETR's ResNet; see fastdetr.nn.backbone.Backbone."""
    if config.architecture not in _CLASSES:
        raise ValueError(f"architecture must be one of {', '.join(_CLASSES)}, got {config.architecture!r}")
    if config.architecture != "detr" and (config.masks or backbone is not None):
        raise ValueError(f"masks and custom backbones are for DETR, not for {config.architecture}")
    module, name = ("segmentation.DETRsegm" if config.masks else _CLASSES[config.architecture]).split(".")
    kind = getattr(importlib.import_module(f"fastdetr.models.{module}"), name)
    return kind(config) if backbone is None else kind(config.changed(backbone="custom"), backbone)

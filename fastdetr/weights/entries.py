"""The original repository's ways to make a model: `build_model` and the torch.hub entries."""

import argparse
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from fastdetr import models
from fastdetr.config import COCO_CLASSES, DEFAULT_WEIGHTS, LossConfig, ModelConfig
from fastdetr.models.detector import Detector
from fastdetr.models.postprocess import PostProcess, PostProcessPanoptic, PostProcessSegm
from fastdetr.models.segmentation import PANOPTIC_THRESHOLD
from fastdetr.weights.imagenet import load_backbone
from fastdetr.weights.inferred import class_settings
from fastdetr.weights.original import flags_of
from fastdetr.weights.pretrained import from_pretrained

# A model, with its postprocessor if that was asked for.
Loaded = Detector | tuple[Detector, nn.Module]
Entry = TypeVar("Entry", bound=Callable[..., Loaded])
_RELEASES = "https://dl.fbaipublicfiles.com/detr/"
_DEFAULT_FLAGS = {"aux_loss": True, "dataset_file": "coco", "lr_backbone": 1e-5, "position_embedding": "sine"}
_OLD_POSITION_NAMES = {"v2": "sine", "v3": "learned"}
_CLASSES_OF_OTHER_DATA = 20


def build_model(args: argparse.Namespace) -> tuple[Detector, nn.Module, dict[str, nn.Module]]:
    """Returns the model, criterion and postprocessors for the flags of the original main.py.

    The losses and gradients are the original's, so an image's padding affects its result. A flag that is missing
    takes the original's default. Three more are honoured if `args` has them: `num_classes`, `backbone_weights` (a Hub
    id, a file or "none"), and `isolate_padding=True`, which gives each image the result that it would have alone.
    """
    flags = {**_DEFAULT_FLAGS, **flags_of(vars(args))}
    flags["position_embedding"] = _OLD_POSITION_NAMES.get(flags["position_embedding"], flags["position_embedding"])
    classes = flags.get("num_classes") or COCO_CLASSES.get(flags["dataset_file"], _CLASSES_OF_OTHER_DATA)
    flags["isolate_padding"] = bool(flags.get("isolate_padding"))
    config = ModelConfig.from_flags(flags, **class_settings(classes, bool(flags.get("masks"))))
    model = models.build(config)
    will_be_overwritten = flags.get("resume") or flags.get("frozen_weights")
    if flags.get("backbone_weights") or not will_be_overwritten:
        load_backbone(model, flags.get("backbone_weights"))
    if flags["lr_backbone"] <= 0:
        model.backbone_body().requires_grad_(False)

    postprocessors: dict[str, nn.Module] = {"bbox": PostProcess()}
    if config.masks:
        if flags.get("frozen_weights"):
            model.freeze_all_but_mask_head()
        postprocessors["segm"] = PostProcessSegm()
        if flags["dataset_file"] == "coco_panoptic":
            postprocessors["panoptic"] = _panoptic_postprocessor(config, PANOPTIC_THRESHOLD)
    criterion = model.build_criterion(LossConfig.from_flags(flags))
    return model, criterion.to(flags.get("device") or "cpu"), postprocessors


def _panoptic_postprocessor(config: ModelConfig, threshold: float) -> PostProcessPanoptic:
    is_thing = {label: label not in (config.stuff_classes or ()) for label in range(config.num_classes)}
    return PostProcessPanoptic(is_thing, threshold)


def _model(config: ModelConfig, weights: str | None, backbone_weights: str | None) -> Detector:
    if weights is not None:
        overrides = {"num_classes": config.num_classes, "dilation": config.dilation, "nheads": config.nheads}
        return from_pretrained(weights, **overrides).train()
    model = models.build(config)
    load_backbone(model, backbone_weights)
    return model


def _detection_entry(name: str, weights: str, backbone: str, dilation: bool = False) -> Callable[..., Loaded]:
    def entry(
        pretrained: bool = False,
        num_classes: int = COCO_CLASSES["coco"],
        return_postprocessor: bool = False,
        *,
        backbone_weights: str | None = None,
    ) -> Loaded:
        config = ModelConfig(backbone=backbone, dilation=dilation, num_classes=num_classes)
        model = _model(config, weights if pretrained else None, backbone_weights)
        return (model, PostProcess()) if return_postprocessor else model

    return _described(entry, name, "DETR", backbone, dilation)


def _panoptic_entry(name: str, weights: str, backbone: str, dilation: bool = False) -> Callable[..., Loaded]:
    def entry(
        pretrained: bool = False,
        num_classes: int = COCO_CLASSES["coco_panoptic"],
        threshold: float = PANOPTIC_THRESHOLD,
        return_postprocessor: bool = False,
        *,
        backbone_weights: str | None = None,
    ) -> Loaded:
        config = ModelConfig(backbone=backbone, dilation=dilation, masks=True, **class_settings(num_classes, True))
        model = _model(config, weights if pretrained else None, backbone_weights)
        return (model, _panoptic_postprocessor(model.config, threshold)) if return_postprocessor else model

    return _described(entry, name, "panoptic DETR", backbone, dilation)


def _described(entry: Entry, name: str, kind: str, backbone: str, dilation: bool) -> Entry:
    """torch.hub lists and documents the entries by these attributes."""
    entry.__name__ = name
    entry.__qualname__ = name
    body = f"dilated {backbone}" if dilation else backbone
    entry.__doc__ = f"Returns {kind} on a {body}, trained on COCO if `pretrained`, and its postprocessor if asked."
    return entry


detr_resnet50 = _detection_entry("detr_resnet50", DEFAULT_WEIGHTS, "resnet50")
detr_resnet50_dc5 = _detection_entry(
    "detr_resnet50_dc5", _RELEASES + "detr-r50-dc5-f0fb7ef5.pth", "resnet50", dilation=True
)
detr_resnet101 = _detection_entry("detr_resnet101", _RELEASES + "detr-r101-2c7b67e5.pth", "resnet101")
detr_resnet101_dc5 = _detection_entry(
    "detr_resnet101_dc5", _RELEASES + "detr-r101-dc5-a2e86def.pth", "resnet101", dilation=True
)
detr_resnet50_panoptic = _panoptic_entry(
    "detr_resnet50_panoptic", _RELEASES + "detr-r50-panoptic-00ce5173.pth", "resnet50"
)
detr_resnet50_dc5_panoptic = _panoptic_entry(
    "detr_resnet50_dc5_panoptic", _RELEASES + "detr-r50-dc5-panoptic-da08f1b1.pth", "resnet50", dilation=True
)
detr_resnet101_panoptic = _panoptic_entry(
    "detr_resnet101_panoptic", _RELEASES + "detr-r101-panoptic-40021d53.pth", "resnet101"
)

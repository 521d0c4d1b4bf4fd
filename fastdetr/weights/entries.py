"""The original repository's ways to make a model: `build_model` and the torch.hub entries."""

from typing import Any

from torch import nn

from fastdetr import models
from fastdetr.config import DEFAULT_WEIGHTS, PREPROCESSING_OPTIONS, LossConfig, ModelConfig
from fastdetr.models.detector import Detector
from fastdetr.models.postprocess import PostProcess, PostProcessPanoptic, PostProcessSegm
from fastdetr.models.segmentation import PANOPTIC_THRESHOLD
from fastdetr.weights.imagenet import load_backbone
from fastdetr.weights.original import class_settings
from fastdetr.weights.pretrained import from_pretrained

_RELEASES = "https://dl.fbaipublicfiles.com/detr/"
_CLASSES_OF_DATASET = {"coco": 91, "coco_panoptic": 250}


def _panoptic_postprocessor(config: ModelConfig, threshold: float = PANOPTIC_THRESHOLD) -> PostProcessPanoptic:
    is_thing = {label: label not in (config.stuff_classes or ()) for label in range(config.num_classes)}
    return PostProcessPanoptic(is_thing, threshold)


def build_model(args: Any) -> tuple[Detector, nn.Module, dict[str, nn.Module]]:
    """The model, criterion and postprocessors for the original main.py's flags; missing ones take its defaults.

    `num_classes` and `backbone_weights` (a Hub id, a file or "none") are honoured if `args` has them.
    """
    flags = {"aux_loss": True, "dataset_file": "coco", "lr_backbone": 1e-5, **vars(args)}
    # Forks have flags with some of these names, and other meanings.
    flags = {name: value for name, value in flags.items() if name not in PREPROCESSING_OPTIONS}
    flags["position_embedding"] = {"v2": "sine", "v3": "learned"}.get(
        name := flags.get("position_embedding", "sine"), name
    )
    classes = flags.get("num_classes") or _CLASSES_OF_DATASET.get(flags["dataset_file"], 20)
    config = ModelConfig.from_flags(flags, **class_settings(classes, bool(flags.get("masks"))))
    model = models.build(config)
    if not (flags.get("resume") or flags.get("frozen_weights")) or flags.get("backbone_weights"):
        load_backbone(model, flags.get("backbone_weights"))
    if flags["lr_backbone"] <= 0:
        model.resnet().requires_grad_(False)
    postprocessors: dict[str, nn.Module] = {"bbox": PostProcess()}
    if config.masks:
        if flags.get("frozen_weights"):
            model.get_submodule("detr").requires_grad_(False)
        postprocessors["segm"] = PostProcessSegm()
        if flags["dataset_file"] == "coco_panoptic":
            postprocessors["panoptic"] = _panoptic_postprocessor(config)
    criterion = model.build_criterion(LossConfig.from_flags(flags))
    return model, criterion.to(flags.get("device") or "cpu"), postprocessors


def _entry(name: str, weights: str, backbone: str, dilation: bool = False, masks: bool = False) -> Any:
    def entry(
        pretrained: bool = False,
        num_classes: int = 250 if masks else 91,
        return_postprocessor: bool = False,
        *,
        threshold: float = PANOPTIC_THRESHOLD,
        backbone_weights: str | None = None,
    ) -> Any:
        if pretrained:
            model = from_pretrained(weights, num_classes=num_classes, dilation=dilation, nheads=8).train()
        else:
            model = models.build(
                ModelConfig(backbone=backbone, dilation=dilation, masks=masks, **class_settings(num_classes, masks))
            )
            load_backbone(model, backbone_weights)
        if not return_postprocessor:
            return model
        return model, _panoptic_postprocessor(model.config, threshold) if masks else PostProcess()

    def panoptic_entry(
        pretrained: bool = False,
        num_classes: int = 250,
        threshold: float = PANOPTIC_THRESHOLD,
        return_postprocessor: bool = False,
        **more: Any,
    ) -> Any:
        return entry(pretrained, num_classes, return_postprocessor, threshold=threshold, **more)

    chosen: Any = panoptic_entry if masks else entry
    chosen.__name__ = chosen.__qualname__ = name
    variant = ", dilated" * dilation + ", for panoptic segmentation" * masks
    chosen.__doc__ = f"DETR on {backbone}{variant}; trained on COCO if `pretrained`."
    return chosen


detr_resnet50 = _entry("detr_resnet50", DEFAULT_WEIGHTS, "resnet50")
detr_resnet50_dc5 = _entry("detr_resnet50_dc5", _RELEASES + "detr-r50-dc5-f0fb7ef5.pth", "resnet50", dilation=True)
detr_resnet101 = _entry("detr_resnet101", _RELEASES + "detr-r101-2c7b67e5.pth", "resnet101")
detr_resnet101_dc5 = _entry("detr_resnet101_dc5", _RELEASES + "detr-r101-dc5-a2e86def.pth", "resnet101", dilation=True)
detr_resnet50_panoptic = _entry(
    "detr_resnet50_panoptic", _RELEASES + "detr-r50-panoptic-00ce5173.pth", "resnet50", masks=True
)
detr_resnet50_dc5_panoptic = _entry(
    "detr_resnet50_dc5_panoptic",
    _RELEASES + "detr-r50-dc5-panoptic-da08f1b1.pth",
    "resnet50",
    dilation=True,
    masks=True,
)
detr_resnet101_panoptic = _entry(
    "detr_resnet101_panoptic", _RELEASES + "detr-r101-panoptic-40021d53.pth", "resnet101", masks=True
)

"""The .pth files of the original DETR and LETR repositories, whose keys are ours."""

import argparse
import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torchvision

from fastdetr.config import LETR_SETTINGS, PREPROCESSING_OPTIONS, ModelConfig
from fastdetr.models import storage
from fastdetr.models.detector import Detector
from fastdetr.models.detr import SetPredictor
from fastdetr.runtime.log import logger
from fastdetr.weights.tensors import State

_BLOCKS_IN_LAYER3 = {
    (2, False): "resnet18",
    (6, False): "resnet34",
    (6, True): "resnet50",
    (23, True): "resnet101",
    (36, True): "resnet152",
}
_COCO_CLASSES, _PANOPTIC_CLASSES, _LAST_COCO_THING = 91, 250, 90


def coco_names() -> list[str]:
    """By category id, with "N/A" in the gaps."""
    return ["N/A", *torchvision.models.detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:]]


def class_settings(num_classes: int, masks: bool, names: list[str] | None = None) -> dict[str, Any]:
    """Files do not say which classes are stuff, but 250 classes with masks are COCO's panoptic ones."""
    panoptic = masks and num_classes == _PANOPTIC_CLASSES
    stuff = list(range(_LAST_COCO_THING + 1, num_classes)) if panoptic else None
    return {"num_classes": num_classes, "class_names": names, "stuff_classes": stuff}


def count(state: State, pattern: str) -> int:
    return len({match[1] for key in state if (match := re.search(pattern, key))})


def resnet_name(state: State) -> str:
    shape = count(state, r"\.layer3\.(\d+)\."), any(".layer3.0.conv3." in key for key in state)
    if shape not in _BLOCKS_IN_LAYER3:
        raise ValueError("the weights have a backbone that is not a ResNet 18, 34, 50, 101 or 152")
    return _BLOCKS_IN_LAYER3[shape]


def read(state: State, args: Any, path: Path, overrides: Mapping[str, Any]) -> tuple[ModelConfig, State]:
    """Shapes tell most of the architecture; `args`, `overrides` or the file's name tell the rest."""
    flags = dict(vars(args) if isinstance(args, argparse.Namespace) else args or {})
    # Forks have flags with some of these names, and other meanings.
    flags = {name: value for name, value in flags.items() if name not in PREPROCESSING_OPTIONS}
    fine, masks = "letr.query_embed.weight" in state, "detr.query_embed.weight" in state
    prefix = "letr." if fine else "detr." if masks else ""
    if f"{prefix}query_embed.weight" not in state or f"{prefix}class_embed.weight" not in state:
        raise ValueError(f"{path} is not a DETR or LETR checkpoint: it has no query_embed and class_embed")
    queries, width = state[f"{prefix}query_embed.weight"].shape
    classes = len(state[f"{prefix}class_embed.weight"]) - 1
    # LETR's older files name their line head as DETR names its box head, so only their shape tells.
    shaped_like_letr = (queries, classes) == (1000, 1) and "giou_loss_coef" not in flags and "architecture" not in flags
    lines = (
        fine or "lines_embed.layers.0.weight" in state or (shaped_like_letr and overrides.get("architecture") != "detr")
    )
    architecture = "letr_fine" if fine else "letr_coarse" if lines else "detr"
    if architecture != "detr":
        state = {key.replace("bbox_embed.", "lines_embed."): value for key, value in state.items()}

    unknown = {"dilation": "dc5" in path.name.lower(), "nheads": 8}
    assumed = {name: value for name, value in unknown.items() if name not in flags and name not in overrides}
    if assumed:
        settings = ", ".join(f"{name}={value}" for name, value in assumed.items())
        logger.warning(f"{path.name} has no args, so it is loaded with {settings}; pass these if they differ")
    # The original gives any COCO-format data 91 classes. Only its released files, which have no args, are
    # surely COCO's.
    is_coco = classes == _COCO_CLASSES and architecture == "detr" and not flags
    guessed = class_settings(classes, masks, coco_names() if is_coco else ["line"] if lines and classes == 1 else None)
    config = ModelConfig.from_flags(
        {
            **(LETR_SETTINGS if architecture != "detr" else {}),
            **guessed,
            **assumed,
            **flags,
            **{n: overrides[n] for n in unknown if n in overrides},
        },
        architecture=architecture,
        backbone=resnet_name(state),
        position_embedding="learned" if any(key.endswith("row_embed.weight") for key in state) else "sine",
        enc_layers=count(state, r"\.encoder\.layers\.(\d+)\."),
        dec_layers=count(state, r"\.decoder\.layers\.(\d+)\."),
        dim_feedforward=len(state[f"{prefix}transformer.decoder.layers.0.linear1.bias"]),
        hidden_dim=width,
        num_queries=queries,
        num_classes=classes,
        pre_norm=f"{prefix}transformer.encoder.norm.weight" in state,
        masks=masks,
    )
    return config, state


def write(model: Detector, path: Path) -> None:
    config = model.live_config()
    if not isinstance(model, SetPredictor):
        raise ValueError(f"the original code has no {config.architecture}")
    if config.decoder_feeds_norm:
        raise ValueError("the original code cannot run this model: it comes from transformers with auxiliary_loss=True")
    if config.canvas is not None:
        raise ValueError("the original code would misread this model's boxes, which are fractions of its canvas")
    contents = {
        "model": {key: tensor.cpu() for key, tensor in model.state_dict().items()},
        "args": argparse.Namespace(**dataclasses.asdict(config)),
        "config": storage.stored_config(config),  # with a version, which `args` lack
    }
    storage.write_checkpoint(path, contents)

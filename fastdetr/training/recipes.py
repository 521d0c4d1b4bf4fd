"""Each model's defaults. This is the only part of the trainer that tells models apart."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from fastdetr.config import DEFAULT_WEIGHTS, LETR_SETTINGS
from fastdetr.training.config import TrainConfig

_TORCHVISION = "https://download.pytorch.org/models/"
# A run this short ends before regularising pays.
_SHORT_RUN_EPOCHS = 10


class Recipe(NamedTuple):
    settings: dict[str, Any]
    weights: str | None = None  # to fine-tune from, with a ResNet-50
    model_settings: dict[str, Any] = {}  # noqa: RUF012
    # Rates that are not given follow `lr` by these factors.
    backbone_factor: float = 0.1
    class_head_factor: float = 1
    lines: bool = False
    short_run: dict[str, Any] = {}  # noqa: RUF012


_ADAMW = {
    "optimizer": "adamw",
    "lr": 1e-4,
    "weight_decay": 1e-4,
    "clip_max_norm": 0.1,
    "batch_size": 2,
    "augmentation": "full",
}
_SGD = {
    "optimizer": "sgd",
    "weight_decay": 1e-4,
    "clip_max_norm": 10,
    "batch_size": 2,
    "augmentation": "flips",
    "epochs": 26,
}
_PAPER = Recipe(_ADAMW | {"epochs": 300, "lr_drop": 200, "warmup_steps": 0, "lr_backbone": 1e-5})
_LETR = Recipe(_ADAMW | {"epochs": 100}, DEFAULT_WEIGHTS, LETR_SETTINGS, lines=True)
_RECIPES = {
    "detr": Recipe(
        _ADAMW | {"epochs": 30, "dropout": 0.1},
        DEFAULT_WEIGHTS,
        backbone_factor=0.3,
        class_head_factor=10,
        short_run={"augmentation": "flips", "dropout": 0.0},
    ),
    "letr": _LETR,
    "letr_coarse": _LETR,
    "letr_fine": _LETR._replace(weights=None),
    # torchvision's rates, for 2 images in place of 16.
    "faster_rcnn": Recipe(
        _SGD | {"lr": 0.0025}, _TORCHVISION + "fasterrcnn_resnet50_fpn_coco-258fb6c6.pth", backbone_factor=1
    ),
    "retinanet": Recipe(
        _SGD | {"lr": 0.00125}, _TORCHVISION + "retinanet_resnet50_fpn_coco-eeacb38b.pth", backbone_factor=1
    ),
    "fast_rcnn": Recipe(_SGD | {"lr": 0.0025}, backbone_factor=1),
    "rcnn": Recipe(_SGD | {"lr": 0.0025}, backbone_factor=1),
}


def recipe_for(config: TrainConfig) -> Recipe:
    if config.model not in _RECIPES:
        raise ValueError(f"model must be one of {', '.join(_RECIPES)}, got {config.model!r}")
    return _PAPER if config.coco_path and config.model == "detr" else _RECIPES[config.model]


def completed(config: TrainConfig) -> TrainConfig:
    """With the recipe's value for each optimisation setting that is None."""
    recipe = recipe_for(config)
    lr = recipe.settings["lr"] if config.lr is None else config.lr
    defaults = {
        "lr_backbone": lr * recipe.backbone_factor,
        "lr_class_head": lr * recipe.class_head_factor,
        **recipe.settings,
    }
    if (config.epochs or defaults["epochs"]) <= _SHORT_RUN_EPOCHS:
        defaults |= recipe.short_run
    return dataclasses.replace(
        config, **{name: value for name, value in defaults.items() if getattr(config, name) is None}
    )


def for_evaluation(config: TrainConfig) -> TrainConfig:
    """With no weights named, it scores the best model of the run in `output_dir`. Of stages, the last counts."""
    if config.resume and Path(config.resume, "focal/last").exists():
        return dataclasses.replace(config, resume=str(Path(config.resume, "focal")))
    if not (config.resume or config.weights) and config.output_dir and (config.output_dir / "best").exists():
        return dataclasses.replace(config, resume=str(config.output_dir / "best"))
    return config


def stages(config: TrainConfig) -> list[TrainConfig]:
    """Runs to make in turn, each in a folder of its own and from the best model of the one before.
    LETR's keep the proportions of its paper's 500, 325 and 25 epochs."""
    if config.model != "letr" or config.output_dir is None:
        return []
    full, folder = completed(config), config.output_dir
    assert full.epochs is not None and full.lr is not None
    later = {"model": "letr_fine", "backbone_weights": None}
    focal = {"lr": full.lr / 10, "class_loss": "softmax_focal"}
    changes: dict[str, dict[str, Any]] = {
        "coarse": {"model": "letr_coarse"},
        "fine": {**later, "weights": folder / "coarse/best", "epochs": max(1, round(0.65 * full.epochs))},
        "focal": {**later, **focal, "weights": folder / "fine/best", "epochs": max(1, round(0.05 * full.epochs))},
    }
    for name, own in changes.items():
        own["resume"] = folder / name if config.resume and (folder / name / "last").exists() else None
    return [dataclasses.replace(config, **own, output_dir=folder / name) for name, own in changes.items()]

"""Each model's defaults. This is the only part of the trainer that tells models apart."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastdetr.config import DEFAULT_WEIGHTS, LETR_SETTINGS
from fastdetr.training.config import ResolvedConfig, TrainConfig

Fields = Mapping[str, Any]  # values for some fields of a config
_TORCHVISION = "https://download.pytorch.org/models/"
# A run this short ends before regularising pays.
_SHORT_RUN_EPOCHS = 10


class Stage(NamedTuple):
    """One of several runs that train a model in turn. Its epochs and rate are the given ones times these factors."""

    folder: str
    settings: Fields
    epochs_factor: float = 1
    lr_divisor: float = 1


@dataclass(frozen=True)
class Recipe:
    """How a model is trained unless the user says otherwise."""

    settings: Fields
    weights: str | None = None  # to fine-tune from, with a ResNet-50
    model_settings: Fields = field(default_factory=dict)
    # Rates that are not given follow `lr` by these factors.
    backbone_factor: float = 0.1
    class_head_factor: float = 1
    lines: bool = False
    short_run: Fields = field(default_factory=dict)
    logs_validation_losses: bool = False
    stages: tuple[Stage, ...] = ()

    def following_rates(self, lr: float) -> dict[str, float]:
        """Returns the rates that follow from `lr`."""
        rates = {"lr_backbone": lr * self.backbone_factor, "lr_class_head": lr * self.class_head_factor}
        return {name: rate for name, rate in rates.items() if name not in self.settings}


_COMMON = {"weight_decay": 1e-4, "batch_size": 2}
_ADAMW = _COMMON | {"optimizer": "adamw", "lr": 1e-4, "clip_max_norm": 0.1, "augmentation": "full"}
_SGD = _COMMON | {"optimizer": "sgd", "clip_max_norm": 10, "augmentation": "flips", "epochs": 26}
_PAPER = Recipe(
    _ADAMW | {"epochs": 300, "lr_drop": 200, "warmup_steps": 0, "lr_backbone": 1e-5}, logs_validation_losses=True
)
_LETR = Recipe(_ADAMW | {"epochs": 100}, weights=DEFAULT_WEIGHTS, model_settings=LETR_SETTINGS, lines=True)
# In the proportions of its paper's 500, 325 and 25 epochs.
_LETR_STAGES = (
    Stage("coarse", {"model": "letr_coarse"}),
    Stage("fine", {"model": "letr_fine"}, epochs_factor=0.65),
    Stage("focal", {"model": "letr_fine", "class_loss": "softmax_focal"}, epochs_factor=0.05, lr_divisor=10),
)
_RECIPES = {
    "detr": Recipe(
        _ADAMW | {"epochs": 30, "dropout": 0.1},
        weights=DEFAULT_WEIGHTS,
        backbone_factor=0.3,
        class_head_factor=10,
        short_run={"augmentation": "flips", "dropout": 0.0},
    ),
    "letr": dataclasses.replace(_LETR, stages=_LETR_STAGES),
    "letr_coarse": _LETR,
    "letr_fine": dataclasses.replace(_LETR, weights=None),
    # torchvision's rates, for 2 images in place of 16.
    "faster_rcnn": Recipe(
        _SGD | {"lr": 0.0025}, weights=_TORCHVISION + "fasterrcnn_resnet50_fpn_coco-258fb6c6.pth", backbone_factor=1
    ),
    "retinanet": Recipe(
        _SGD | {"lr": 0.00125}, weights=_TORCHVISION + "retinanet_resnet50_fpn_coco-eeacb38b.pth", backbone_factor=1
    ),
    "fast_rcnn": Recipe(_SGD | {"lr": 0.0025}, backbone_factor=1),
    "rcnn": Recipe(_SGD | {"lr": 0.0025}, backbone_factor=1),
}
# The models that train in stages, by their name.
STAGED = {name: recipe.stages for name, recipe in _RECIPES.items() if recipe.stages}


def recipe_for(config: TrainConfig) -> Recipe:
    """Returns the recipe of the config's model. With `coco_path`, DETR's is that of its paper."""
    return _PAPER if config.coco_path and config.model == "detr" else _RECIPES[config.model]


def completed(config: TrainConfig) -> ResolvedConfig:
    """Returns the config with the recipe's value for each optimisation setting that is None."""
    recipe = recipe_for(config)
    given = config.given()
    lr = recipe.settings["lr"] if config.lr is None else config.lr
    defaults = {**recipe.settings, **recipe.following_rates(lr)}
    if given.get("epochs", defaults["epochs"]) <= _SHORT_RUN_EPOCHS:
        defaults |= recipe.short_run
    return ResolvedConfig(**defaults | given)

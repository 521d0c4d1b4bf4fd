"""The model that a run starts with: fresh, fine-tuned from other weights, or from its own checkpoint."""

import math
from pathlib import Path

from torch import nn

from fastdetr import models
from fastdetr.config import COCO_CLASSES, Fields, ModelConfig
from fastdetr.data.split import Split
from fastdetr.inference.evaluate import labels_of_classes
from fastdetr.models.detector import Detector
from fastdetr.runtime.log import logger
from fastdetr.training.config import TrainConfig
from fastdetr.training.recipes import family_for, recipe_for
from fastdetr.weights.imagenet import load_backbone
from fastdetr.weights.inferred import resnet_name
from fastdetr.weights.pretrained import adapted, from_pretrained
from fastdetr.weights.tensors import locate, read_file, state_of

# Weights fit only a model that agrees with them in these.
_SHAPE_FLAGS = (
    "backbone",
    "position_embedding",
    "enc_layers",
    "dec_layers",
    "dim_feedforward",
    "hidden_dim",
    "nheads",
    "pre_norm",
)
_SPARE_QUERIES = 1.2
_QUERY_STEP = 50


def starting_weights(config: TrainConfig, has_own_backbone: bool) -> str | None:
    """Returns the weights to fine-tune from: those named, or else the recipe's if they fit the model."""
    named = config.frozen_weights or config.weights
    if named is not None:
        return None if named == "none" else named
    fresh = _fresh_config(config)
    flags = _model_flags(config)
    has_other_shape = any(flags[name] != getattr(fresh, name) for name in _SHAPE_FLAGS if name in flags)
    if has_other_shape or config.backbone_weights or has_own_backbone:
        return None
    return recipe_for(config).weights


def new_model(config: TrainConfig, train: Split, backbone: nn.Module | None) -> Detector:
    """Returns the model of a new run, with the classes of `train` and enough queries for it."""
    source = starting_weights(config, has_own_backbone=backbone is not None)
    if source is not None:
        return _fine_tuned(config, train, source, backbone)

    flags = _model_flags(config)
    if config.backbone_weights not in (None, "none") and config.backbone is None and backbone is None:
        state = state_of(read_file(locate(str(config.backbone_weights))))
        flags = {**flags, "backbone": resnet_name(state)}
    takes_imagenet_weights = family_for(config).network is None
    if takes_imagenet_weights and recipe_for(config).weights and not (config.weights or config.backbone_weights):
        logger.warning("the COCO weights do not fit this architecture, so only the backbone starts trained")
    wanted = _fresh_config(config).changed(**flags, **_class_settings(config, train))
    model = models.build(_with_enough_queries(wanted, config, train), backbone)
    load_backbone(model, config.backbone_weights)
    return model


def stored_model(config: TrainConfig, source: str | Path, backbone: nn.Module | None) -> Detector:
    """Returns a checkpoint's or folder's model with its own classes, and the model flags of `config`."""
    flags = _model_flags(config)
    if backbone is not None:
        flags = {**flags, "backbone": backbone}
    return from_pretrained(source, **flags)


def take_class_ids(model: Detector, config: TrainConfig, split: Split) -> None:
    """Gives a resumed model's classes the ids that they have in the data now."""
    if config.coco_path:  # labels are category numbers, whatever the checkpoint's data called them
        model.config = model.config.changed(**_class_settings(config, split, model.config.num_classes))
        return
    if config.frozen_weights or model.config.class_names is None:
        return
    ids = list(model.config.ids)
    for class_id, label in zip(split.classes.ids, labels_of_classes(split.classes, model.config), strict=True):
        if label >= 0:
            ids[label] = class_id
    if len(set(map(str, ids))) < len(ids):
        raise ValueError("the data has given the id of a class that it no longer lists to another class")
    if ids != model.config.ids:
        logger.warning("the data's class ids have changed, and the model's follow them")
        model.config = model.config.changed(class_ids=ids)


def _fresh_config(config: TrainConfig) -> ModelConfig:
    return ModelConfig(architecture=config.model, **family_for(config).model_settings)


def _model_flags(config: TrainConfig) -> Fields:
    """The fields of ModelConfig that the user has set."""
    names = (*_SHAPE_FLAGS, "dilation", "masks", "num_queries", "image_size")
    flags = {name: getattr(config, name) for name in names if getattr(config, name)}
    if config.dropout is not None:
        flags["dropout"] = config.dropout
    return flags | {"aux_loss": config.aux_loss}


def _class_settings(config: TrainConfig, train: Split, count: int | None = None) -> Fields:
    ids, names, stuff = train.classes
    if not config.coco_path:
        return {"class_names": names, "class_ids": ids, "num_classes": len(ids), "stuff_classes": stuff}
    # As in the original, a label is the category's own number.
    numbers = [int(class_id) for class_id in ids]
    count = count or max(COCO_CLASSES[config.dataset_file], max(numbers) + 1)
    name_of = dict(zip(numbers, names, strict=True))
    return {
        "class_names": [name_of.get(number, "N/A") for number in range(count)],
        "class_ids": None,
        "num_classes": count,
        "stuff_classes": None if stuff is None else [numbers[index] for index in stuff],
    }


def _fine_tuned(config: TrainConfig, train: Split, source: str, backbone: nn.Module | None) -> Detector:
    flags = _model_flags(config)
    # A bare file cannot tell these from its tensors.
    overrides = {name: flags[name] for name in ("dilation", "nheads", "backbone") if name in flags}
    if backbone is not None:
        overrides["backbone"] = backbone
        flags = {name: value for name, value in flags.items() if name != "backbone"}
    loaded = from_pretrained(source, **overrides)

    wanted = loaded.config.changed(architecture=config.model, masks=config.masks)
    family = family_for(config)
    if family.model_settings != loaded.family.model_settings:
        wanted = wanted.changed(**family.model_settings)
    wanted = wanted.changed(**flags)
    if config.frozen_weights:
        wanted = wanted.changed(**_frozen_class_settings(config, train, loaded.config))
    else:
        wanted = _with_enough_queries(wanted.changed(**_class_settings(config, train)), config, train)
    return adapted(loaded, wanted, backbone)


def _frozen_class_settings(config: TrainConfig, train: Split, frozen: ModelConfig) -> Fields:
    """A frozen class head cannot learn new classes, so it stays as it is."""
    if frozen.class_names is None or config.coco_path:
        return _class_settings(config, train)
    labels = labels_of_classes(train.classes, frozen)
    if -1 in labels:
        unknown = train.classes.names[labels.index(-1)]
        raise ValueError(f"the frozen detector does not know the class {unknown!r}; train it on this data first")
    stuff = train.classes.stuff
    return {"stuff_classes": None if stuff is None else [labels[index] for index in stuff]}


def _with_enough_queries(model: ModelConfig, config: TrainConfig, train: Split) -> ModelConfig:
    most_objects = int(train.object_counts().max())
    if model.top_k is not None and most_objects > model.top_k:
        model = model.changed(top_k=None)
    if most_objects <= model.num_queries:
        return model
    if config.num_queries is not None or config.coco_path:
        logger.warning(f"an image has {most_objects} objects, but the model has only {model.num_queries} queries")
        return model
    return model.changed(num_queries=_QUERY_STEP * math.ceil(_SPARE_QUERIES * most_objects / _QUERY_STEP))

"""The data and the starting model of a run."""

import math
from typing import Any

from torch import nn

from fastdetr import models
from fastdetr.config import ModelConfig
from fastdetr.data.folder import DataFolder, check, hold_out, report
from fastdetr.data.layout import Wanted
from fastdetr.data.own_dataset import OwnDataset
from fastdetr.data.split import Split
from fastdetr.models.detector import Detector
from fastdetr.runtime.log import logger
from fastdetr.training.config import TrainConfig
from fastdetr.training.recipes import recipe_for
from fastdetr.weights.imagenet import load_backbone
from fastdetr.weights.original import resnet_name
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


def read_data(config: TrainConfig, train_data: Any, val_data: Any) -> tuple[Split, Split]:
    """The training and validation splits, checked. With `eval` both are the validation split."""
    key = "lines" if recipe_for(config).lines else "boxes"
    train = val = None
    if train_data is not None:
        train = OwnDataset(train_data, "train", key)
    if val_data is not None:
        val = OwnDataset(val_data, "val", key, train.classes.names if train else None)
    if train is None and not (config.eval and val):
        return _from_folder(config, val)
    splits = (train or val, val) if val else hold_out(train, config.seed)  # type: ignore[arg-type]
    for split in splits:
        report(split)
    return splits


def _from_folder(config: TrainConfig, val: Split | None) -> tuple[Split, Split]:
    panoptic = config.dataset_file == "coco_panoptic"
    root = (config.coco_panoptic_path if panoptic else None) or config.data or config.coco_path
    if root is None:
        raise ValueError("there is nothing to train on: give data, a folder")
    folder = DataFolder(
        root, Wanted(recipe_for(config).lines, config.masks, panoptic, config.remove_difficult), config.coco_path
    )
    years = ("train2017", "val2017") if config.coco_path else ("train", "val")
    train = (
        folder.read(config.val_split, years[1], "val", "test")
        if config.eval
        else folder.read(config.train_split, years[0], "train", "trainval")
    )
    check(train)
    if config.eval or val is not None:
        return train, val or train
    if config.val_split is None and folder.name_of(years[1], "val") in (None, train.name):
        return hold_out(train, config.seed)
    val = folder.read(config.val_split, years[1], "val")
    check(val)
    return train, val


def _class_settings(config: TrainConfig, train: Split, count: int | None = None) -> dict[str, Any]:
    ids, names, stuff = train.classes
    if not config.coco_path:
        return {"class_names": names, "class_ids": ids, "num_classes": len(ids), "stuff_classes": stuff}
    # As in the original, a label is the category's own number.
    numbers = [int(class_id) for class_id in ids]
    count = count or max(250 if config.dataset_file == "coco_panoptic" else 91, max(numbers) + 1)
    named = dict(zip(numbers, names, strict=True))
    stuff = stuff and [numbers[index] for index in stuff]
    return {
        "class_names": [named.get(n, "N/A") for n in range(count)],
        "class_ids": None,
        "num_classes": count,
        "stuff_classes": stuff,
    }


def starting_model(config: TrainConfig, train: Split, backbone: nn.Module | None, checkpoint: Any) -> Detector:
    """`checkpoint` is the file of the run to continue, if any."""
    recipe = recipe_for(config)
    flags = {name: getattr(config, name) for name in (*_SHAPE_FLAGS, "dilation", "masks", "num_queries", "image_size")}
    settings = {name: value for name, value in flags.items() if value} | {"aux_loss": config.aux_loss}
    settings |= {} if config.dropout is None else {"dropout": config.dropout}
    own_backbone = {} if backbone is None else {"backbone": backbone}
    if checkpoint is not None:
        model = from_pretrained(checkpoint, **settings | own_backbone)
        if config.coco_path:  # labels are category numbers, whatever the checkpoint's data called them
            model.config = model.config.changed(**_class_settings(config, train, model.config.num_classes))
        return model

    fresh = ModelConfig(architecture=config.model, **recipe.model_settings)
    other_shape = any(settings.get(name, getattr(fresh, name)) != getattr(fresh, name) for name in _SHAPE_FLAGS)
    source = config.frozen_weights or config.weights
    if source is None and not (other_shape or config.backbone_weights or backbone):
        source = recipe.weights
    if source not in (None, "none"):
        return _fine_tuned(config, train, str(source), settings | own_backbone)

    if config.eval:
        raise ValueError("there is no trained model to evaluate: give weights or resume")
    if config.backbone_weights not in (None, "none") and config.backbone is None and backbone is None:
        state = state_of(read_file(locate(str(config.backbone_weights))))
        settings["backbone"] = resnet_name({f".{key}": tensor for key, tensor in state.items()})
    if recipe.weights and not (config.weights or config.backbone_weights):
        logger.warning("the COCO weights do not fit this architecture, so only the backbone starts trained")
    wanted = fresh.changed(**settings | _class_settings(config, train))
    model = models.build(wanted.changed(**_queries(config, wanted, train)), backbone)
    load_backbone(model, config.backbone_weights)
    return model


def _fine_tuned(config: TrainConfig, train: Split, source: str, settings: dict[str, Any]) -> Detector:
    loaded = from_pretrained(
        source, **{name: settings[name] for name in ("dilation", "nheads", "backbone") if name in settings}
    )
    stored, classes = loaded.config, _class_settings(config, train)
    if config.eval and not stored.architecture.startswith(config.model):
        raise ValueError(
            f"{source} is a {stored.architecture} model, so there is no trained {config.model} to evaluate"
        )
    wanted = stored.changed(architecture=stored.architecture if config.eval else config.model, masks=config.masks)
    if stored.architecture == "detr" and config.model != "detr":
        wanted = wanted.changed(**recipe_for(config).model_settings, max_size=ModelConfig.max_size)
    backbone = settings.pop("backbone") if isinstance(settings.get("backbone"), nn.Module) else None
    wanted = wanted.changed(**settings)
    if config.eval:
        classes = {}
    elif config.frozen_weights:
        # A frozen class head cannot learn new classes, so it stays as it is.
        unknown = set(train.classes.names) - set(stored.names) if stored.class_names else set()
        if unknown and not config.coco_path:
            raise ValueError(
                f"the frozen detector does not know the class {sorted(unknown)[0]!r}; train it on this data first"
            )
        classes = (
            classes
            if stored.class_names is None or config.coco_path
            else {"stuff_classes": _stuff_by_name(train, stored)}
        )
    wanted = wanted.changed(**classes)
    wanted = wanted if config.eval or config.frozen_weights else wanted.changed(**_queries(config, wanted, train))
    return adapted(loaded, wanted, backbone)


def _stuff_by_name(train: Split, stored: ModelConfig) -> list[int] | None:
    stuff = train.classes.stuff
    return stuff and [stored.names.index(train.classes.names[index]) for index in stuff]


def _queries(config: TrainConfig, model: ModelConfig, train: Split) -> dict[str, int]:
    most = int(train.object_counts().max())
    if most <= model.num_queries:
        return {}
    if config.num_queries is not None or config.coco_path:
        logger.warning(f"an image has {most} objects, but the model has only {model.num_queries} queries")
        return {}
    return {"num_queries": 50 * math.ceil(_SPARE_QUERIES * most / 50)}

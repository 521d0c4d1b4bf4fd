"""The .pth files of the original DETR and LETR repositories, whose keys are ours."""

import argparse
import dataclasses
from pathlib import Path

from fastdetr.config import COCO_CLASSES, LETR_SETTINGS, PREPROCESSING_OPTIONS, Fields, ModelConfig
from fastdetr.models import storage
from fastdetr.models.detector import Detector
from fastdetr.models.families import FAMILIES
from fastdetr.runtime.log import logger
from fastdetr.weights.inferred import class_settings, coco_names, layer_count, resnet_name
from fastdetr.weights.source import WeightSource
from fastdetr.weights.tensors import State

# Where a file keeps its DETR: alone, under a mask head, or under LETR's fine stage.
_PREFIXES = ("", "detr.", "letr.")


def flags_of(args: argparse.Namespace | Fields | None) -> Fields:
    """Returns the original's flags, without those that forks have given other meanings than ModelConfig's."""
    flags = vars(args) if isinstance(args, argparse.Namespace) else args or {}
    return {name: value for name, value in flags.items() if name not in PREPROCESSING_OPTIONS}


def family_of(source: WeightSource) -> str | None:
    """Returns which of the two repositories' models a file holds, if any."""
    state = source.state
    prefix = _prefix(state)
    if prefix is None or source.path.is_dir():
        return None
    if prefix == "letr.":
        return "letr_fine"
    if "lines_embed.layers.0.weight" in state:
        return "letr_coarse"
    # LETR's older files name their line head as DETR names its box head, so only their shape tells.
    queries = len(state[f"{prefix}query_embed.weight"])
    classes = len(state[f"{prefix}class_embed.weight"]) - 1
    has_detrs_flags = {"giou_loss_coef", "architecture"} & flags_of(source.contents.get("args")).keys()
    is_letr = queries == LETR_SETTINGS["num_queries"] and classes == 1 and not has_detrs_flags
    return "letr_coarse" if is_letr else "detr"


def read(source: WeightSource, overrides: Fields) -> tuple[ModelConfig, State]:
    """Returns a file's config and tensors. Shapes tell most of the architecture, and `args` the rest."""
    state = source.state
    prefix = _prefix(state)
    name = family_of(source)
    if overrides.get("architecture") == "detr" and f"{prefix}bbox_embed.layers.0.weight" in state and prefix != "letr.":
        name = "detr"  # one that is only shaped like LETR
    family = FAMILIES[str(name)]
    if family.key == "lines":
        state = {key.replace("bbox_embed.", "lines_embed."): value for key, value in state.items()}

    flags = flags_of(source.contents.get("args"))
    masks = prefix == "detr."
    queries, width = state[f"{prefix}query_embed.weight"].shape
    classes = len(state[f"{prefix}class_embed.weight"]) - 1
    names = None
    if family.key == "lines" and classes == 1:
        names = ["line"]
    elif family.key == "boxes" and classes == COCO_CLASSES["coco"] and not flags:
        # The original gives any COCO-format data 91 classes. Only its released files have no args.
        names = coco_names()

    unshaped = _settings_without_shape(source.path, flags, overrides)
    config = ModelConfig.from_flags(
        {**family.model_settings, **class_settings(classes, masks, names), **flags, **unshaped},
        architecture=family.name,
        backbone=resnet_name(state),
        position_embedding="learned" if any(key.endswith("row_embed.weight") for key in state) else "sine",
        enc_layers=layer_count(state, "encoder.layers"),
        dec_layers=layer_count(state, "decoder.layers"),
        dim_feedforward=len(state[f"{prefix}transformer.decoder.layers.0.linear1.bias"]),
        hidden_dim=width,
        num_queries=queries,
        num_classes=classes,
        pre_norm=f"{prefix}transformer.encoder.norm.weight" in state,
        masks=masks,
    )
    return config, state


def write(model: Detector, path: Path) -> None:
    """Writes a .pth file that the original code loads, or raises a ValueError if that would misread the model."""
    config = model.live_config()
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


def _prefix(state: State) -> str | None:
    for prefix in _PREFIXES:
        if f"{prefix}query_embed.weight" in state and f"{prefix}class_embed.weight" in state:
            return prefix
    return None


def _settings_without_shape(path: Path, flags: Fields, overrides: Fields) -> Fields:
    """Dilation and the head count change no tensor's shape. If nothing else tells them, they are assumed."""
    usual = {"dilation": "dc5" in path.name.lower(), "nheads": 8}
    assumed = {name: value for name, value in usual.items() if name not in flags and name not in overrides}
    if assumed:
        settings = ", ".join(f"{name}={value}" for name, value in assumed.items())
        logger.warning(f"{path.name} has no args, so it is loaded with {settings}; pass these if they differ")
    return assumed | {name: overrides[name] for name in usual if name in overrides}

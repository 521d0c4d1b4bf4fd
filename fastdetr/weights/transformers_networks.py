"""Folders of the families whose networks come from transformers, which reads and writes them itself."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch

from fastdetr.config import PREPROCESSING_OPTIONS, Fields, ModelConfig
from fastdetr.models.detector import Detector
from fastdetr.models.families import FAMILIES
from fastdetr.models.network import network_of, num_queries_name, tied_weights
from fastdetr.runtime.files import JsonObject, writing
from fastdetr.runtime.log import logger
from fastdetr.weights import processors
from fastdetr.weights.source import WeightSource
from fastdetr.weights.tensors import State

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# ModelConfig has the classes. Anchors for one stored size would be wrong at any other, and without it they follow
# the input. The rest describe a file, and not a network.
_NOT_KEPT = ("id2label", "label2id", "class_ids", "anchor_image_size", "model_type", "_name_or_path", "architectures")


def family_of(source: WeightSource) -> str | None:
    """Returns the family of a folder's `model_type`, if there is one."""
    model_type = source.config.get("model_type")
    families = [family for family in FAMILIES.values() if family.network and family.network.model_type == model_type]
    return families[0].name if families else None


def read(source: WeightSource, overrides: Fields) -> tuple[ModelConfig, State]:
    """Returns a folder's config, with its processor's settings, and its tensors under our keys."""
    family = FAMILIES[str(family_of(source))]
    record = network_of(family.name)
    network = _load(source)
    theirs = network.config
    names = [theirs.id2label[index] for index in range(theirs.num_labels)]
    fields = dict(family.model_settings)
    if processors.has_processor(source.path):
        fields = {name: value for name, value in fields.items() if name not in PREPROCESSING_OPTIONS}
        fields |= processors.read(source.path, default_type=f"{record.processor}ImageProcessor")
    fields |= {
        "architecture": family.name,
        "transformers_config": _as_json(theirs),
        "tied_weights": tied_weights(network),
        "num_queries": getattr(theirs, num_queries_name(family.name, theirs)),
        "dropout": getattr(theirs, record.dropout),
        "aux_loss": theirs.auxiliary_loss,
        "num_classes": len(names),
        "class_names": None if all(name.startswith("LABEL_") for name in names) else names,
        "class_ids": source.config.get("class_ids"),
    }
    return ModelConfig(**fields), network.state_dict(prefix="network.")


def write(model: Detector, folder: Path) -> None:
    """Writes a folder that transformers loads as its own model, with an image processor."""
    config = model.live_config()
    network = cast("PreTrainedModel", model.exportable().network)
    if config.class_ids is not None:
        network.config.class_ids = config.class_ids  # transformers keeps entries that it does not know
    processors.write(config, folder, network_of(config.architecture).processor)  # first, since it may refuse
    # Copies, so that a shared tensor is stored under all its names; see `_load`.
    state = {key: tensor.clone() for key, tensor in network.state_dict().items()}
    with writing(folder), _quietly():
        network.save_pretrained(folder, state_dict=state)


def _load(source: WeightSource) -> "PreTrainedModel":
    from transformers import AutoModelForObjectDetection

    if any(name.endswith("Segmentation") for name in source.config.get("architectures") or ()):
        raise ValueError(f"cannot load {source.path}: fastdetr has no mask head for {source.config['model_type']}")
    try:
        with _quietly():
            network, report = AutoModelForObjectDetection.from_pretrained(
                source.path,
                dtype=torch.float32,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are reported below, by name
            )
    except Exception as error:  # the errors of a bad config share no base class
        raise ValueError(f"transformers cannot load {source.path}: {error}") from error

    missing = [key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")]
    misfits = [key for key, *_ in report["mismatched_keys"]]
    extra = [key for key in report["unexpected_keys"] if not key.endswith("num_batches_tracked")]
    if missing:
        raise ValueError(f"{source.path} lacks {len(missing)} tensors that the model needs, such as {min(missing)}")
    if misfits:
        raise ValueError(f"{source.path} has {len(misfits)} tensors that do not fit its config, such as {min(misfits)}")
    if extra:
        logger.warning(f"{source.path} has {len(extra)} tensors that transformers does not use, such as {min(extra)}")
    # transformers draws DEIMv2's shared box head anew, and does not say so, if it was stored under a later name.
    own = network.state_dict()
    for name in tied_weights(network).keys() & source.state.keys():
        own[name].copy_(source.state[name])
    return network


def _as_json(config: "PreTrainedConfig") -> JsonObject:
    settings = json.loads(config.to_json_string(use_diff=False))
    return {name: value for name, value in settings.items() if name not in _NOT_KEPT}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Without transformers' progress bars and its table of keys."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()

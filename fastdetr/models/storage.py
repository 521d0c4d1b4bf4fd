"""The stored model: model.safetensors with the original's keys, and config.json."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from fastdetr.config import DETR_OPTIONS, NETWORK_OPTIONS, PREPROCESSING_OPTIONS, ModelConfig
from fastdetr.models.families import FAMILIES
from fastdetr.runtime.files import JsonObject, replacing, write_json

# Version 2 adds PREPROCESSING_OPTIONS, and version 3 the networks of transformers.
FORMAT_VERSION = 3
WEIGHTS = "model.safetensors"
CONFIG = "config.json"


def write_tensors(path: Path, state: Mapping[str, Tensor]) -> None:
    """Replaces `path` by a safetensors file."""
    # Copies, because safetensors refuses tensors that share memory, as LETR's two backbones do.
    tensors = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in state.items()}
    with replacing(path) as temporary:
        try:
            save_file(tensors, temporary, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None


def write_checkpoint(path: Path, contents: Mapping[str, object]) -> None:
    """Replaces `path` by a `torch.save` file."""
    with replacing(path) as temporary, temporary.open("wb") as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):  # torch hides a full disk behind an error of its own
                raise error.__context__ from None
            raise


def write(folder: str | os.PathLike[str], config: ModelConfig, state: Mapping[str, Tensor]) -> None:
    """Writes a model's two files into `folder`."""
    write_tensors(Path(folder, WEIGHTS), state)
    write_json(Path(folder, CONFIG), stored_config(config))


def stored_config(config: ModelConfig) -> JsonObject:
    """The contents of config.json, in the oldest version that can hold them, so that older releases read it too."""
    fields = dataclasses.asdict(config)
    if FAMILIES[config.architecture].network is not None:
        return {"format_version": 3} | _without(fields, DETR_OPTIONS)
    fields = _without(fields, NETWORK_OPTIONS)
    if any(fields[name] != getattr(ModelConfig, name) for name in PREPROCESSING_OPTIONS):
        return {"format_version": 2, **fields}
    return {"format_version": 1} | _without(fields, PREPROCESSING_OPTIONS)


def _without(fields: JsonObject, names: tuple[str, ...]) -> JsonObject:
    return {name: value for name, value in fields.items() if name not in names}


def read_config(stored: JsonObject) -> ModelConfig:
    """The config that `stored_config` gave, in this release or an earlier one."""
    if stored["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"the model has format version {stored['format_version']}, "
            f"and this fastdetr reads up to {FORMAT_VERSION}; upgrade it"
        )
    return ModelConfig.from_flags(stored)

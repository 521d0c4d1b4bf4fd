"""The stored model: model.safetensors with the original's keys, and config.json."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from fastdetr.config import ModelConfig
from fastdetr.runtime.files import replacing, write_json

FORMAT_VERSION = 1
WEIGHTS, CONFIG = "model.safetensors", "config.json"


def write_tensors(path: Path, state: Mapping[str, Tensor]) -> None:
    # Copies, because safetensors refuses tensors that share memory, as LETR's two backbones do.
    tensors = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in state.items()}
    with replacing(path) as temporary:
        save_file(tensors, temporary, metadata={"format": "pt"})


def write(folder: str | os.PathLike[str], config: ModelConfig, state: Mapping[str, Tensor]) -> None:
    write_tensors(Path(folder, WEIGHTS), state)
    write_json(Path(folder, CONFIG), stored_config(config))


def stored_config(config: ModelConfig) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **dataclasses.asdict(config)}


def read_config(stored: Mapping[str, Any]) -> ModelConfig:
    if stored["format_version"] != FORMAT_VERSION:
        raise ValueError(
            f"the model has format version {stored['format_version']}, "
            f"and this fastdetr reads {FORMAT_VERSION}; upgrade it"
        )
    return ModelConfig.from_flags(stored)

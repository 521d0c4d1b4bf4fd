import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fastdetr import models
from fastdetr.config import PREPROCESSING_OPTIONS, ModelConfig
from fastdetr.models import storage
from fastdetr.models.detector import Detector
from fastdetr.runtime.files import read_json
from fastdetr.weights import original, torchvision_format, transformers_format
from fastdetr.weights.tensors import State, load_exactly, locate, read_file, state_of
from fastdetr.weights.transfer import transfer

# Settings that leave every tensor's shape and meaning as they are.
_FREE_SETTINGS = {"dilation", "dropout", "nheads", "aux_loss", "isolate_padding", "decoder_feeds_norm", "class_ids"}
_FREE_SETTINGS |= {"stuff_classes", "image_size", "max_size", "mean", "std", *PREPROCESSING_OPTIONS}


def from_pretrained(source: str | os.PathLike[str], **overrides: Any) -> Detector:
    """A model in eval mode from a Hub id, our folder, a transformers folder or an original .pth.

    `overrides` are ModelConfig's fields. Other classes, more queries or `masks=True` keep the
    weights that still fit. A model saved with a custom backbone takes it as `backbone=module`.
    """
    backbone = overrides.pop("backbone") if isinstance(overrides.get("backbone"), nn.Module) else None
    path = locate(source)
    stored, state = _read(path, overrides)
    if (stored.backbone == "custom") != (backbone is not None):
        raise ValueError(
            "backbone=module is needed for a model saved with a custom backbone, "
            f"and only then; {source} has {stored.backbone}"
        )
    with _SkipRandomInit():
        model = models.build(stored, backbone)
    load_exactly(model, state, source)
    return adapted(model, stored.changed(**overrides), backbone).eval()


def adapted(model: Detector, wanted: ModelConfig, backbone: nn.Module | None = None) -> Detector:
    """The model itself if it is as wanted, and otherwise a new one with the weights that fit."""
    changed = {name for name, value in vars(wanted).items() if value != getattr(model.config, name)}
    if not changed:
        return model
    with _SkipRandomInit() if changed <= _FREE_SETTINGS else contextlib.nullcontext():
        result = models.build(wanted, backbone)
    transfer(model, result)
    return result


def _read(path: Path, overrides: Mapping[str, Any]) -> tuple[ModelConfig, State]:
    if path.name == storage.WEIGHTS and path.with_name(storage.CONFIG).exists():
        path = path.parent
    contents = read_file(path)
    state = state_of(contents)
    if isinstance(contents.get("config"), dict) and "format_version" in contents["config"]:
        return storage.read_config(contents["config"]), state
    if path.is_file() and torchvision_format.recognises(state):
        return torchvision_format.read(state, path), state
    if path.is_file():
        return original.read(state, contents.get("args"), path, overrides)
    if not (path / storage.CONFIG).exists():
        raise FileNotFoundError(f"{path} has no {storage.CONFIG}")
    stored = read_json(path / storage.CONFIG)
    if "format_version" in stored:
        return storage.read_config(stored), state
    return transformers_format.read(stored, state, path)


class _SkipRandomInit(TorchFunctionMode):
    """Drawing weights that are about to be overwritten takes longer than loading them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.Tensor.normal_, torch.Tensor.uniform_) or getattr(func, "__module__", "") == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)

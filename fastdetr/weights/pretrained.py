"""A model from stored weights, in any format that a family can read."""

import contextlib
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fastdetr import models
from fastdetr.config import PREPROCESSING_OPTIONS, Fields, ModelConfig
from fastdetr.models import storage
from fastdetr.models.detector import Detector
from fastdetr.models.families import FAMILIES
from fastdetr.weights.source import Reader, WeightSource
from fastdetr.weights.tensors import State, load_exactly, locate
from fastdetr.weights.transfer import transfer

# Settings that leave every tensor's shape and meaning as they are.
_FREE_SETTINGS = {"dilation", "dropout", "nheads", "aux_loss", "isolate_padding", "decoder_feeds_norm", "class_ids"}
_FREE_SETTINGS |= {"stuff_classes", "image_size", "max_size", "mean", "std", "top_k", *PREPROCESSING_OPTIONS}


def from_pretrained(source: str | os.PathLike[str], **overrides: object) -> Detector:
    """Returns a model in eval mode.

    Args:
        source: a Hub id, a URL, a folder of ours or of transformers, or a file of the original or of torchvision.
        overrides: fields of ModelConfig. Other classes, more queries or `masks=True` keep the weights that still
            fit. A model that was saved with a custom backbone takes it as `backbone=module`.
    """
    backbone = None
    if isinstance(overrides.get("backbone"), nn.Module):
        backbone = cast(nn.Module, overrides.pop("backbone"))
    stored, state = _read(WeightSource.open(locate(source)), overrides)
    if (stored.backbone == "custom") != (backbone is not None):
        raise ValueError(
            "backbone=module is needed for a model saved with a custom backbone, "
            f"and only then; {source} has {stored.backbone}"
        )
    with _for_overwriting(stored):
        model = models.build(stored, backbone)
    load_exactly(model, state, source)
    return adapted(model, stored.changed(**overrides), backbone).eval()


def family_of_weights(source: str | os.PathLike[str]) -> str:
    """Returns the name of the family of the model that `from_pretrained` would give."""
    opened = WeightSource.open(locate(source))
    if opened.is_ours:
        return storage.read_config(opened.config).architecture
    _, family = _recognised(opened)
    return family


def adapted(model: Detector, wanted: ModelConfig, backbone: nn.Module | None = None) -> Detector:
    """Returns the model itself if it is as wanted, and otherwise a new one with the weights that fit."""
    changed = {name for name, value in vars(wanted).items() if value != getattr(model.config, name)}
    if not changed:
        return model
    family = FAMILIES.get(wanted.architecture)
    if family is not None and model.family.name not in (family.name, *family.starts_from):
        raise ValueError(f"{family.name} cannot start from {model.family.name} weights")
    with _for_overwriting(wanted) if changed <= _FREE_SETTINGS else contextlib.nullcontext():
        result = models.build(wanted, backbone)
    transfer(model, result)
    return result


def _read(source: WeightSource, overrides: Fields) -> tuple[ModelConfig, State]:
    if source.is_ours:
        return storage.read_config(source.config), source.state
    reader, _ = _recognised(source)
    return reader.read(source, overrides)


def _recognised(source: WeightSource) -> tuple[Reader, str]:
    """The reader of someone else's weights, and the name of their family."""
    for module in dict.fromkeys(module for family in FAMILIES.values() for module in family.readers):
        reader = cast(Reader, importlib.import_module(module))
        if family := reader.family_of(source):
            return reader, family
    if "model_type" in source.config:
        raise ValueError(
            f"cannot load {source.path}: fastdetr has no model for its model_type, {source.config['model_type']!r}; "
            "fastdetr.patch speeds up transformers' own"
        )
    known = ", ".join(name for name, family in FAMILIES.items() if family.readers)
    raise ValueError(f"{source.path} is not a checkpoint of a model that fastdetr reads ({known})")


def _for_overwriting(config: ModelConfig) -> contextlib.AbstractContextManager[object]:
    """A block in which to build a model whose weights are about to be loaded."""
    family = FAMILIES.get(config.architecture)
    if family is not None and family.network is not None:  # `patch` draws random weights for its trials
        return contextlib.nullcontext()
    return _SkipRandomInit()


class _SkipRandomInit(TorchFunctionMode):
    """Drawing weights that are about to be overwritten takes longer than loading them."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in (torch.Tensor.normal_, torch.Tensor.uniform_) or getattr(func, "__module__", "") == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)

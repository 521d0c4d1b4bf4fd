"""The detectors. Importing this package loads no torch; each family's code is loaded when a model is built."""

import pkgutil
from typing import TYPE_CHECKING

from fastdetr.config import NETWORK_OPTIONS, ModelConfig
from fastdetr.models.families import FAMILIES

if TYPE_CHECKING:
    from torch import nn

    from fastdetr.models.detector import Detector


def build(config: ModelConfig, backbone: "nn.Module | None" = None) -> "Detector":
    """Returns a model with random weights.

    Args:
        config: its `architecture` names the family.
        backbone: a module from normalised images to one feature map, with `num_channels`, in place of DETR's ResNet.
    """
    if config.architecture not in FAMILIES:
        raise ValueError(f"architecture must be one of {', '.join(FAMILIES)}, got {config.architecture!r}")
    family = FAMILIES[config.architecture]
    for name in NETWORK_OPTIONS:
        if family.network is None and getattr(config, name) is not None:
            raise ValueError(f"{name} is for the networks of transformers, and {family.name} is not one")
    class_name = family.mask_model_class if config.masks else family.model_class
    if class_name is None:
        raise ValueError(f"{family.name} has no mask head")
    model_class = pkgutil.resolve_name(class_name)
    if backbone is None:
        return model_class(config)
    if config.masks or not family.takes_own_backbone:
        raise ValueError(f"{'a mask head' if config.masks else family.name} cannot take a custom backbone")
    return model_class(config.changed(backbone="custom"), backbone)

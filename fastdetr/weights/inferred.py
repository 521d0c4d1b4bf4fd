"""What a weight file does not say, and the keys and shapes of its tensors tell."""

import re

import torchvision

from fastdetr.config import COCO_CLASSES, Fields
from fastdetr.weights.tensors import State

# By the number of blocks in layer3, and whether they are bottlenecks.
_RESNETS = {
    (2, False): "resnet18",
    (6, False): "resnet34",
    (6, True): "resnet50",
    (23, True): "resnet101",
    (36, True): "resnet152",
}


def coco_names() -> list[str]:
    """Returns COCO's class names by category id, with "N/A" in the gaps."""
    return ["N/A", *torchvision.models.detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:]]


def class_settings(num_classes: int, masks: bool, names: list[str] | None = None) -> Fields:
    """Returns ModelConfig's fields for classes. 250 of them with masks are COCO's panoptic ones, with its stuff."""
    stuff = None
    if masks and num_classes == COCO_CLASSES["coco_panoptic"]:
        stuff = list(range(COCO_CLASSES["coco"], num_classes))
    return {"num_classes": num_classes, "class_names": names, "stuff_classes": stuff}


def layer_count(state: State, name: str) -> int:
    """Returns how many numbered layers a state dict has under the module `name`, such as "encoder.layers"."""
    pattern = re.compile(rf"(?:^|\.){re.escape(name)}\.(\d+)\.")
    return len({match[1] for key in state if (match := pattern.search(key))})


def resnet_name(state: State) -> str:
    """Returns which ResNet a state dict holds, under torchvision's keys with any prefix."""
    shape = layer_count(state, "layer3"), any("layer3.0.conv3." in key for key in state)
    if shape not in _RESNETS:
        raise ValueError("the weights have a backbone that is not a ResNet 18, 34, 50, 101 or 152")
    return _RESNETS[shape]

"""transformers' image processors as fields of ModelConfig, and back. This needs no transformers installed."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from fastdetr.config import ModelConfig
from fastdetr.runtime.files import JsonObject, read_json, write_json

_FILE = "preprocessor_config.json"
_NESTING_FILE = "processor_config.json"
_INTERPOLATIONS = {0: "nearest", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_DEFAULTS: JsonObject = {
    "do_resize": True,
    "size": {"shortest_edge": ModelConfig.image_size, "longest_edge": ModelConfig.max_size},
    "resample": 2,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": ModelConfig.mean,
    "image_std": ModelConfig.std,
    "do_pad": True,
    "pad_size": None,
}
_STEPS_WITHOUT_EFFECT = ("do_convert_rgb", "do_convert_annotations")


class _Processor(NamedTuple):
    """What a processor class does that its file does not say."""

    defaults: JsonObject
    size_divisor: int = 1  # where it resizes by the shortest edge
    antialias: bool = True


_PROCESSORS = {
    "Detr": _Processor(_DEFAULTS),
    "ConditionalDetr": _Processor(_DEFAULTS),
    "DeformableDetr": _Processor(_DEFAULTS),
    "RfDetr": _Processor(_DEFAULTS, antialias=False),
    "RTDetr": _Processor(_DEFAULTS | {"size": {"height": 640, "width": 640}, "do_normalize": False, "do_pad": False}),
    "Yolos": _Processor(_DEFAULTS, size_divisor=16),
}


def read(folder: Path, default_type: str = "DetrImageProcessor") -> JsonObject:
    """Returns the ModelConfig fields that prepare images as the processor in a transformers folder does.

    `default_type` is the class to assume where the folder names none. A setting that has no counterpart
    here raises a ValueError that names it.
    """
    stored = {name: value for name, value in _stored_settings(folder).items() if value is not None}
    try:
        processor = _processor(stored.get("image_processor_type", stored.get("feature_extractor_type", default_type)))
        settings = processor.defaults | stored
        _refuse_unknown_steps(settings)
        fields = _resizing(settings) | _normalisation(settings)
        if settings["do_pad"] and settings["pad_size"]:
            fields["canvas"] = _sides(settings, "pad_size")
    except ValueError as error:
        raise ValueError(f"cannot follow the image processor of {folder}: {error}") from None
    if fields["resize"] == "keep_shape":
        fields["size_divisor"] = processor.size_divisor
    return fields | {"antialias": processor.antialias}


def has_processor(folder: Path) -> bool:
    """Whether a transformers folder says how its images are prepared."""
    return bool(_stored_settings(folder))


def write(config: ModelConfig, folder: Path, kind: str = "Detr") -> None:
    """Writes the image processor of this `kind` that follows `config`, or raises a ValueError naming what it lacks."""
    processor = _PROCESSORS[kind]
    size_divisor = processor.size_divisor if config.resize == "keep_shape" else 1
    for name, value in (("size_divisor", size_divisor), ("antialias", processor.antialias)):
        if getattr(config, name) != value:
            raise ValueError(f"transformers' {kind}ImageProcessor cannot follow {name}={getattr(config, name)}")
    size = {"shortest_edge": config.image_size, "longest_edge": config.max_size}
    if config.target_size is not None:
        keys = ("height", "width") if config.resize == "stretch" else ("max_height", "max_width")
        size = dict(zip(keys, config.target_size, strict=True))
    settings = {
        "image_processor_type": f"{kind}ImageProcessor",
        "do_resize": config.resize != "none",
        "size": size,
        "resample": next(number for number, name in _INTERPOLATIONS.items() if name == config.interpolation),
        "do_normalize": True,
        "image_mean": config.mean,
        "image_std": config.std,
    }
    if config.canvas is not None:
        settings |= {"do_pad": True, "pad_size": {"height": config.canvas[0], "width": config.canvas[1]}}
    write_json(folder / _FILE, settings)


def _stored_settings(folder: Path) -> JsonObject:
    if (folder / _NESTING_FILE).exists() and (nested := read_json(folder / _NESTING_FILE).get("image_processor")):
        return nested
    return read_json(folder / _FILE) if (folder / _FILE).exists() else {}


def _processor(class_name: str) -> _Processor:
    family = re.sub("(ImageProcessor|FeatureExtractor).*", "", class_name)
    if family not in _PROCESSORS:
        raise ValueError(f"its image_processor_type is {class_name}, and those of {', '.join(_PROCESSORS)} are known")
    return _PROCESSORS[family]


def _refuse_unknown_steps(settings: JsonObject) -> None:
    for name, value in settings.items():
        if name.startswith("do_") and value and name not in _DEFAULTS and name not in _STEPS_WITHOUT_EFFECT:
            raise ValueError(f"{name} is not supported")


def _resizing(settings: JsonObject) -> JsonObject:
    if not settings["do_resize"]:
        return {"resize": "none"}
    if settings["resample"] not in _INTERPOLATIONS:
        raise ValueError(f"resample={settings['resample']} is not supported, only {_INTERPOLATIONS}")
    fields = {"interpolation": _INTERPOLATIONS[settings["resample"]]}
    size = settings["size"]
    if isinstance(size, int):  # as older versions wrote it
        size = {"shortest_edge": size, "longest_edge": settings.get("max_size")}
    match size:
        case {"shortest_edge": int(short_side)}:
            max_size = size.get("longest_edge") or ModelConfig.max_size
            sizes = {"image_size": short_side, "max_size": max_size, "size_rounding": "transformers"}
            return fields | {"resize": "keep_shape", **sizes}
        case {"max_height": int(height), "max_width": int(width)}:
            return fields | {"resize": "fit", "target_size": (height, width)}
        case {"longest_edge": int(long_side)}:
            return fields | {"resize": "fit", "target_size": (long_side, long_side)}
    return fields | {"resize": "stretch", "target_size": _sides(settings, "size")}


def _sides(settings: JsonObject, name: str) -> tuple[int, int]:
    match settings[name]:
        case {"height": int(height), "width": int(width)} | [int(height), int(width)]:
            return height, width
        case int(side):
            return side, side
    raise ValueError(f"{name}={settings[name]} is not supported")


def _normalisation(settings: JsonObject) -> JsonObject:
    """Ours applies to pixels divided by 255, so any other factor goes into the mean and the deviation."""
    mean, std = (settings["image_mean"], settings["image_std"]) if settings["do_normalize"] else (0, 1)
    white = 255 * settings["rescale_factor"] if settings["do_rescale"] else 255
    if math.isclose(white, 1):
        white = 1
    return {"mean": _per_channel(mean, white), "std": _per_channel(std, white)}


def _per_channel(values: float | list[float], divisor: float) -> tuple[float, ...]:
    if isinstance(values, int | float):
        values = [values] * 3
    return tuple(value / divisor for value in values)

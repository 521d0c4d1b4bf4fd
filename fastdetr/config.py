"""What a model is, and how its loss is weighted. Field names are the original's flags. No torch here."""

import dataclasses
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
DEFAULT_WEIGHTS = "facebook/detr-resnet-50"
ClassId = int | str
Size = tuple[int, int]  # height, width
Fields = Mapping[str, Any]  # values for some of a config's fields
# The original's class counts, by its `dataset_file`. Labels are COCO's category numbers, which have gaps.
COCO_CLASSES = {"coco": 91, "coco_panoptic": 250}


@dataclass
class _Settings:
    """A dataclass whose `Literal` fields take only the values that they list."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            choices = _choices(field.type)
            value = getattr(self, field.name)
            if choices and value not in choices:
                listed = ", ".join(str(choice) for choice in choices if choice is not None)
                raise ValueError(f"{field.name} must be one of {listed}, got {value!r}")

    @classmethod
    def from_flags(cls, flags: Fields, **fields: Any) -> Self:
        """Builds the settings from `fields`, and from those entries of `flags` that name a field and are not None."""
        names = {field.name for field in dataclasses.fields(cls)}
        known = {name: value for name, value in flags.items() if name in names and value is not None}
        return cls(**known | fields)


def _choices(annotation: object) -> tuple[object, ...]:
    """The values of `Literal[...]` or `Literal[...] | None`. Any other type has none."""
    parts = typing.get_args(annotation)
    if typing.get_origin(annotation) is Literal:
        return parts
    if len(parts) == 2 and typing.get_origin(parts[0]) is Literal and parts[1] is type(None):
        return (*typing.get_args(parts[0]), None)
    return ()


@dataclass
class ModelConfig(_Settings):
    """A model's architecture, its classes, and how its images are prepared. docs/models.md describes the last."""

    architecture: str = "detr"
    backbone: str = "resnet50"
    dilation: bool = False
    position_embedding: Literal["sine", "learned"] = "sine"
    enc_layers: int = 6
    dec_layers: int = 6
    dim_feedforward: int = 2048
    hidden_dim: int = 256
    dropout: float = 0.1
    nheads: int = 8
    num_queries: int = 100
    pre_norm: bool = False
    masks: bool = False
    aux_loss: bool = False
    # False gives the original's numbers for padded batches, which depend on the padding.
    isolate_padding: bool = True
    # transformers' `auxiliary_loss=True` network: each normalised decoder output feeds the next layer.
    decoder_feeds_norm: bool = False
    norm_eps: float = 1e-5  # of Faster R-CNN's and RetinaNet's frozen BatchNorm

    # A network of transformers has its own config in place of DETR_OPTIONS. The other fields override that.
    transformers_config: dict[str, Any] | None = None
    tied_weights: dict[str, str] | None = None  # its parameters' further names, each with its first
    top_k: int | None = None  # how many pairs of query and class its scores are cut to; by default `num_queries`

    num_classes: int = 91
    class_names: list[str] | None = None
    class_ids: list[ClassId] | None = None  # the dataset's own id of each class; by default its index
    stuff_classes: list[int] | None = None  # indices; set only for a panoptic model

    image_size: int = 800
    max_size: int = 1333
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    # keep_shape scales the short side to `image_size`, unless the long one would then pass `max_size`.
    # fit keeps the shape too, and makes the image as large as `target_size` allows. stretch gives exactly that size.
    resize: Literal["keep_shape", "fit", "stretch", "none"] = "keep_shape"
    target_size: Size | None = None
    # Each image is padded to this size at its bottom and right, and the model's boxes are fractions of this size.
    canvas: Size | None = None
    # Where `max_size` applies, the two libraries make the long side differ by a pixel or two.
    size_rounding: Literal["original", "transformers"] = "original"
    size_divisor: int = 1  # resized sides are rounded down to a multiple of it
    interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear"
    antialias: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        positive = ("dec_layers", "dim_feedforward", "hidden_dim", "nheads", "num_queries", "num_classes")
        for name in (*positive, "image_size", "max_size", "size_divisor"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, got {getattr(self, name)}")
        if self.top_k is not None and self.top_k < 1:
            raise ValueError(f"top_k must be at least 1, got {self.top_k}")
        if self.hidden_dim % self.nheads or self.hidden_dim % 4:
            raise ValueError(f"hidden_dim {self.hidden_dim} must be a multiple of 4 and of nheads, {self.nheads}")
        for name in ("class_names", "class_ids"):
            if getattr(self, name) is not None and len(getattr(self, name)) != self.num_classes:
                raise ValueError(f"{name} has {len(getattr(self, name))} entries for {self.num_classes} classes")
        self._settle_preprocessing()

    def _settle_preprocessing(self) -> None:
        self.mean = tuple(self.mean)
        self.std = tuple(self.std)
        self.target_size = _as_size("target_size", self.target_size)
        self.canvas = _as_size("canvas", self.canvas)
        if (self.resize in ("fit", "stretch")) != (self.target_size is not None):
            raise ValueError(
                "target_size is needed when resize is fit or stretch, and only then; "
                f"got resize={self.resize!r} and target_size={self.target_size}"
            )
        if self.canvas is not None:
            self.isolate_padding = False  # a canvas is part of the picture that the model learnt from

    def changed(self, **fields: Any) -> "ModelConfig":
        """Returns a copy with these fields changed. Whatever depends on a changed field follows it."""
        unknown = sorted(fields.keys() - vars(self).keys())
        if unknown:
            raise ValueError(f"unknown model setting {unknown[0]!r}; the settings are {', '.join(vars(self))}")
        if fields.get("class_names") is not None:
            fields = {"num_classes": len(fields["class_names"]), **fields}
        if fields.get("num_classes", self.num_classes) != self.num_classes:
            fields = {"class_names": None, "class_ids": None, "stuff_classes": None, **fields}
        if fields.get("resize") in ("keep_shape", "none"):
            fields = {"target_size": None, **fields}
        if "image_size" in fields:
            fields = self._sizes_for(fields["image_size"]) | fields
        return dataclasses.replace(self, **fields)

    def _sizes_for(self, short_side: int) -> dict[str, object]:
        """The other size settings, scaled to suit a new short side."""
        sizes: dict[str, object] = {"max_size": round(self.max_size * short_side / self.image_size)}
        if self.resize == "none":
            return sizes | {"resize": "keep_shape"}
        for name, size in (("target_size", self.target_size), ("canvas", self.canvas)):
            if size is not None:
                sizes[name] = tuple(round(side * short_side / self.short_side) for side in size)
        return sizes

    @property
    def short_side(self) -> int:
        """The usual short side of a resized image."""
        return min(self.target_size) if self.target_size else self.image_size

    @property
    def fixed_input_size(self) -> Size | None:
        """The size of all of the model's inputs, if they have one size."""
        if self.canvas is None and self.resize == "stretch" and self.size_divisor == 1:
            return self.target_size
        return self.canvas

    @property
    def ids(self) -> list[ClassId]:
        """Each class's id in the data that the model was trained on."""
        return self.class_ids or list(range(self.num_classes))

    @property
    def names(self) -> list[str]:
        """Each class's name, or else its id as text."""
        return self.class_names or [str(class_id) for class_id in self.ids]


def _as_size(name: str, value: object) -> Size | None:
    match value:
        case None:
            return None
        case [int(height), int(width)] if min(height, width) >= 1:
            return height, width
    raise ValueError(f"{name} must be (height, width) in whole pixels, got {value!r}")


# The fields that say how images are prepared, beyond DETR's own sizes and normalisation.
PREPROCESSING_OPTIONS = (
    "resize",
    "target_size",
    "canvas",
    "size_rounding",
    "size_divisor",
    "interpolation",
    "antialias",
)

# The fields that only a network of transformers has, and those that mean nothing to one.
NETWORK_OPTIONS = ("transformers_config", "tied_weights", "top_k")
DETR_OPTIONS = (
    "backbone",
    "dilation",
    "position_embedding",
    "enc_layers",
    "dec_layers",
    "dim_feedforward",
    "hidden_dim",
    "nheads",
    "pre_norm",
    "decoder_feeds_norm",
    "norm_eps",
)

LETR_SETTINGS: Fields = {
    "num_queries": 1000,
    "image_size": 1100,
    "max_size": 1333,
    "mean": (0.538, 0.494, 0.453),
    "std": (0.257, 0.263, 0.273),
}


@dataclass(kw_only=True)
class LossConfig(_Settings):
    """The weights of the matching cost and of the losses."""

    set_cost_class: float = 1
    """Weight of the class term in the matching cost."""
    set_cost_bbox: float = 5
    """Weight of the L1 term in the matching cost."""
    set_cost_giou: float = 2
    """Weight of the GIoU term in the matching cost."""
    bbox_loss_coef: float = 5
    """Weight of the L1 loss on boxes or lines."""
    giou_loss_coef: float = 2
    """Weight of the GIoU loss."""
    mask_loss_coef: float = 1
    """Weight of the mask focal loss."""
    dice_loss_coef: float = 1
    """Weight of the mask dice loss."""
    eos_coef: float = 0.1
    """Weight of the no-object class."""
    class_loss: Literal["cross_entropy", "softmax_focal"] = "cross_entropy"
    """The classification loss."""

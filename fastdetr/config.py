"""What a model is, and how its loss is weighted. Field names are the original's flags. No torch here."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
DEFAULT_WEIGHTS = "facebook/detr-resnet-50"
ClassId = int | str


class _FromFlags:
    @classmethod
    def from_flags(cls, flags: Mapping[str, Any], **fields: Any) -> Self:
        """From those entries of `flags` that name a field and are not None."""
        names = {field.name for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
        return cls(**{name: value for name, value in flags.items() if name in names and value is not None} | fields)


@dataclass
class ModelConfig(_FromFlags):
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

    num_classes: int = 91
    class_names: list[str] | None = None
    class_ids: list[ClassId] | None = None  # the dataset's own id of each class; by default its index
    stuff_classes: list[int] | None = None  # indices; set only for a panoptic model

    image_size: int = 800
    max_size: int = 1333
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def __post_init__(self) -> None:
        self.mean, self.std = tuple(self.mean), tuple(self.std)
        for name in (
            "dec_layers",
            "dim_feedforward",
            "hidden_dim",
            "nheads",
            "num_queries",
            "num_classes",
            "image_size",
        ):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, got {getattr(self, name)}")
        if self.hidden_dim % self.nheads or self.hidden_dim % 4:
            raise ValueError(f"hidden_dim {self.hidden_dim} must be a multiple of 4 and of nheads, {self.nheads}")
        if self.position_embedding not in ("sine", "learned"):
            raise ValueError(f"position_embedding must be sine or learned, got {self.position_embedding!r}")
        for name in ("class_names", "class_ids"):
            if getattr(self, name) is not None and len(getattr(self, name)) != self.num_classes:
                raise ValueError(f"{name} has {len(getattr(self, name))} entries for {self.num_classes} classes")

    def changed(self, **fields: Any) -> "ModelConfig":
        """A copy in which whatever depends on a changed field follows it."""
        unknown = sorted(fields.keys() - vars(self).keys())
        if unknown:
            raise ValueError(f"unknown model setting {unknown[0]!r}; the settings are {', '.join(vars(self))}")
        if fields.get("class_names") is not None:
            fields = {"num_classes": len(fields["class_names"]), **fields}
        if fields.get("num_classes", self.num_classes) != self.num_classes:
            fields = {"class_names": None, "class_ids": None, "stuff_classes": None, **fields}
        if "image_size" in fields:
            fields = {"max_size": round(self.max_size * fields["image_size"] / self.image_size), **fields}
        return dataclasses.replace(self, **fields)

    @property
    def ids(self) -> list[ClassId]:
        return self.class_ids or list(range(self.num_classes))

    @property
    def names(self) -> list[str]:
        return self.class_names or [str(class_id) for class_id in self.ids]


LETR_SETTINGS: dict[str, Any] = {
    "num_queries": 1000,
    "image_size": 1100,
    "mean": (0.538, 0.494, 0.453),
    "std": (0.257, 0.263, 0.273),
}


@dataclass(kw_only=True)
class LossConfig(_FromFlags):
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

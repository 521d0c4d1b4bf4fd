"""The trainer's settings, which are also the flags of `fastdetr train`. No torch here."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tyro

from fastdetr.config import LossConfig
from fastdetr.models.families import model_names

_LOWEST_VALUES = {
    0: ("lr", "lr_backbone", "lr_class_head", "weight_decay", "warmup_steps", "num_workers", "seed", "start_epoch"),
    1: ("epochs", "batch_size", "accumulation_steps", "lr_drop", "eval_every", "log_every", "image_size"),
}


@dataclass(kw_only=True)
class TrainConfig(LossConfig):
    """Train a detector. Settings left at None follow the model's recipe."""

    data: Path | None = None
    """A folder of COCO JSON, Pascal VOC or YOLO data, to fine-tune on."""
    output_dir: Path | None = None
    """For checkpoints, logs and pictures. The same command continues an unfinished run in it."""
    model: Annotated[str, tyro.conf.arg(metavar="{" + ",".join(model_names()) + "}")] = "detr"
    """What to train; by default the model of `weights`. letr runs the coarse, fine and focal stages in turn."""
    weights: str | None = None
    """To start from: a Hub id, a folder or a file, or "none". By default COCO's, if they fit the model."""
    backbone_weights: str | None = None
    """Start from this ImageNet backbone instead: a Hub id or a file, or "none"."""
    image_size: int | None = None
    """Evaluation's short side. Training sizes scale with it."""
    epochs: int | None = None
    batch_size: int | None = None
    """Images per GPU and forward pass."""
    accumulation_steps: int = 1
    """Forward passes per optimiser step."""
    train_split: str | None = None
    """By default the split named train, or else the one that is not meant for scoring."""
    val_split: str | None = None
    """Without a validation split, a tenth of the training images is held out."""
    augmentation: Literal["full", "flips", "zoom", "none"] | None = None
    """full is DETR's flips, scales and crops. zoom is RT-DETR's colour changes, zooms out, crops and flips."""
    group_by_size: bool = True
    """Batch images of similar augmented size, which saves padding."""

    optimizer: Literal["adamw", "sgd"] | None = None
    lr: float | None = None
    lr_backbone: float | None = None
    """0 freezes the backbone."""
    lr_class_head: float | None = None
    weight_decay: float | None = None
    warmup_steps: int | None = None
    lr_drop: int | None = None
    """Divide the rate by ten after every so many epochs, instead of decaying it smoothly."""
    clip_max_norm: float | None = None
    """0 turns clipping off."""
    ema: float = 0
    """Evaluate and save a moving average of the weights with this decay, such as 0.999."""
    seed: int = 42

    device: str | None = None
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto is bf16 on a GPU and fp32 on a CPU."""
    cuda_graphs: bool = True
    activation_checkpointing: bool = False
    """Recompute activations to save memory. It turns CUDA graphs off."""
    num_workers: int | None = None
    resume: str | None = None
    """A run's folder, or a checkpoint of ours or of the original DETR. A run keeps the settings not given."""
    eval: bool = False
    """Only evaluate: `resume`, `weights`, or else the best model in `output_dir`."""
    eval_every: int = 1
    """Epochs between evaluations and checkpoints."""
    log_every: int = 20
    """Steps between log lines, each of which waits for the GPU."""
    checkpoint_minutes: float = 15
    """Also save `last` this often."""
    tensorboard: bool = False

    backbone: str | None = None
    dilation: bool = False
    position_embedding: Literal["sine", "learned"] | None = None
    enc_layers: int | None = None
    dec_layers: int | None = None
    dim_feedforward: int | None = None
    hidden_dim: int | None = None
    dropout: float | None = None
    nheads: int | None = None
    num_queries: int | None = None
    """By default they grow to fit the most crowded image."""
    pre_norm: bool = False
    aux_loss: bool = True
    masks: bool = False
    """Train a mask head. On panoptic data the model is panoptic."""
    frozen_weights: str | None = None
    """Train only the mask head, on top of this detector."""

    coco_path: Path | None = None
    """In place of --data: train as the original main.py does, from an ImageNet backbone."""
    coco_panoptic_path: Path | None = None
    dataset_file: Literal["coco", "coco_panoptic"] = "coco"
    remove_difficult: bool = False
    """Treat Pascal VOC's difficult objects as crowds."""
    start_epoch: int = 0
    world_size: int = 1
    """As in the original, the launcher's WORLD_SIZE overrides it."""
    dist_url: str = "env://"

    def __new__(cls, **settings: object) -> Self:
        """Notes which settings are named."""
        config = super().__new__(cls)
        # `ema=0` and no `ema` look alike later, but only the first changes a resumed run. A copy names all fields.
        is_copy = len(settings) == len(dataclasses.fields(cls))
        vars(config)["_named"] = set() if is_copy else set(settings)
        return config

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model not in model_names():
            raise ValueError(f"model must be one of {', '.join(model_names())}, got {self.model!r}")
        for name in ("data", "output_dir", "coco_path", "coco_panoptic_path"):
            value = getattr(self, name)
            setattr(self, name, Path(value) if value else None)
        for name in ("weights", "backbone_weights", "resume", "frozen_weights"):
            value = getattr(self, name)
            setattr(self, name, str(value) if value else None)

    def given(self) -> dict[str, Any]:
        """Returns the settings that were named when this was made, or that differ from their defaults."""
        settings = {}
        for setting in dataclasses.fields(self):
            value = getattr(self, setting.name)
            if value is not None and (setting.name in vars(self)["_named"] or value != setting.default):
                settings[setting.name] = value
        return settings

    def changed(self, **settings: Any) -> "TrainConfig":
        """Returns a copy with these settings. Unlike `dataclasses.replace`, it remembers which were given."""
        return TrainConfig(**self.given() | settings)

    def check(self) -> None:
        """Raises a ValueError for a setting that is out of range, or that contradicts another."""
        self.__post_init__()  # a field may have been assigned since
        for bound, names in _LOWEST_VALUES.items():
            for name in names:
                value = getattr(self, name)
                if value is not None and not value >= bound:
                    raise ValueError(f"{name} must be at least {bound}, got {value}")
        if not 0 <= self.ema < 1:
            raise ValueError(f"ema must be within [0, 1), got {self.ema}")
        if self.data and self.coco_path:
            raise ValueError("give either data, to fine-tune, or coco_path, for the paper's recipe")
        if self.frozen_weights and not self.masks:
            raise ValueError("frozen_weights trains only the mask head, so it needs masks")


@dataclass(kw_only=True)
class ResolvedConfig(TrainConfig):
    """A TrainConfig that its recipe has completed, so that none of these is None. `recipes.completed` makes one."""

    epochs: int = field()
    batch_size: int = field()
    augmentation: Literal["full", "flips", "zoom", "none"] = field()
    optimizer: Literal["adamw", "sgd"] = field()
    lr: float = field()
    lr_backbone: float = field()
    lr_class_head: float = field()
    weight_decay: float = field()
    clip_max_norm: float = field()

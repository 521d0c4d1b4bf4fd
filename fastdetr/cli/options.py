"""The flags of every command but `train`, whose flags are TrainConfig."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from fastdetr.config import DEFAULT_WEIGHTS, Fields


@dataclass(kw_only=True)
class _Model:
    weights: str = DEFAULT_WEIGHTS
    """A Hub id, a saved folder, a transformers folder or an original .pth."""
    image_size: int | None = None
    """The short side to resize to; by default the model's own."""
    dilation: bool = False
    """For a DC5 .pth that says so neither in its args nor in its name."""

    def overrides(self) -> Fields:
        """Returns the fields of ModelConfig that were typed."""
        fields: dict[str, int | bool] = {}
        if self.image_size is not None:
            fields["image_size"] = self.image_size
        if self.dilation:
            fields["dilation"] = True
        return fields


@dataclass(kw_only=True)
class _Inference(_Model):
    device: str | None = None
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto is fp16 on a GPU and fp32 on a CPU."""
    batch_size: int | None = None


@dataclass(kw_only=True)
class Predict(_Inference):
    """Detect objects in images, and write predictions.json and overlays."""

    inputs: Positional[list[Path]]
    """Images, or folders of them."""
    output_dir: Path = Path("predictions")
    threshold: float | None = None
    """The lowest score to keep: 0.5 by default, and 0.85 for a panoptic model."""
    overlays: bool = True
    attention: bool = False
    """Also draw where the decoder looks for each detection."""
    points: tuple[tuple[float, float], ...] = ()
    """Pixels, as x y pairs, whose encoder attention to draw too."""


@dataclass(kw_only=True)
class Evaluate(_Inference):
    """Score a model on a dataset, and write metrics.json, results.json and a precision-recall plot."""

    data: Path
    """A folder of COCO JSON, Pascal VOC or YOLO data."""
    split: str | None = None
    """By default the validation split, or else the test split, or else the images that the model's run held out."""
    output_dir: Path = Path("evaluation")


@dataclass(kw_only=True)
class Export(_Model):
    """Write a model as ONNX, as a transformers folder, or as the original DETR's .pth."""

    format: Literal["onnx", "transformers", "detr"]
    output: Path


@dataclass(kw_only=True)
class Bench:
    """Check each op against its baseline, then time both. Only a Hub id as model downloads anything."""

    quick: bool = False
    """A few small workloads."""
    only: str | None = None
    """A regular expression for the "op workload" rows to run."""
    op: tuple[str, ...] = ()
    """Run only the rows of these ops, such as attention or criterion."""
    json: bool = False
    """Print the results as JSON."""
    model: str | None = None
    """Time a detector from pixels to detections instead: a family, a Hub id, a folder, or all for the classic five."""
    device: str | None = None
    csv: Path | None = None
    """Add the results to this file as they come."""


@dataclass(kw_only=True)
class Doctor:
    """Say which code each op runs and why, and check every kernel. It exits non-zero if one fails."""

    json: bool = False
    """Print the findings as JSON."""
    all: bool = False
    """Also check the rarer forms of the kernels, such as attention with large heads."""

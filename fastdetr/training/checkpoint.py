"""The file from which a run goes on. It has the original's keys, and some of ours beside them."""

import argparse
import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastdetr.data.record import SplitRecord
from fastdetr.models import storage
from fastdetr.runtime.files import JsonObject
from fastdetr.training.optimization import Optimization
from fastdetr.weights.tensors import locate, read_file

CHECKPOINT = "checkpoint.pth"


@dataclass
class Position:
    """How far a run has come. A field that is added here needs a default that suits older checkpoints."""

    epoch: int = 0
    step_in_epoch: int = 0
    images_per_step: int = 0
    train_images: int | None = None
    best: float | None = None
    best_was_scored_on: str | None = None  # a digest of the validation images and their objects
    # True from the save at an epoch's end until that epoch's scores are in `history`.
    awaits_validation: bool = False
    skips_in_a_row: int = 0
    # Over this epoch's steps that were not skipped.
    sums: dict[str, float] = field(default_factory=dict)
    counted_steps: int = 0
    history: list[JsonObject] = field(default_factory=list)  # the lines of log.txt

    def means(self) -> dict[str, float]:
        """Returns the mean of each loss over this epoch so far."""
        return {name: total / self.counted_steps for name, total in self.sums.items()}

    def restart_epoch(self) -> None:
        """Goes back to the first step of this epoch."""
        self.step_in_epoch = 0
        self.sums = {}
        self.counted_steps = 0

    def next_epoch(self) -> None:
        """Goes on to the first step of the next epoch."""
        self.epoch += 1
        self.restart_epoch()


class Checkpoint:
    """A checkpoint of ours or of the original, or only a model's weights."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.contents: dict[str, Any] = read_file(path)

    @property
    def has_optimizer(self) -> bool:
        """False for weights alone, from which a run can start but not go on."""
        return "optimizer" in self.contents

    @property
    def settings(self) -> JsonObject | None:
        """The settings of the run that wrote it, if that was one of ours."""
        return vars(self.contents["args"]) if "position" in self.contents else None

    @property
    def record(self) -> SplitRecord | None:
        """The run's split. Release 0.1 did not record it."""
        return SplitRecord.from_json(self.contents["split"]) if "split" in self.contents else None

    def position(self) -> Position:
        """Returns how far the run had come. The original stores only its last finished epoch."""
        if "position" in self.contents:
            return Position(**self.contents["position"])
        return Position(epoch=self.contents["epoch"] + 1)


def find_checkpoint(source: str) -> Path:
    """Returns what `resume` names: a run's last checkpoint for its folder, and otherwise that very file or model."""
    path = locate(source)
    for file in (path / "last" / CHECKPOINT, path / CHECKPOINT):
        if file.is_file():
            return file
    return path


def contents_of(
    optimization: Optimization, position: Position, settings: JsonObject, record: SplitRecord
) -> dict[str, object]:
    """Returns all that a run needs in order to go on, for `torch.save`."""
    return {
        "model": optimization.model.state_dict(),
        **optimization.state_dict(position.epoch),
        "epoch": position.epoch - 1,
        "args": argparse.Namespace(**settings),
        "config": storage.stored_config(optimization.model.live_config()),
        "position": dataclasses.asdict(position),
        "split": record.as_json(),
    }

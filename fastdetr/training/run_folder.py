"""A run's output folder: whose it is, and its checkpoints."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

import torch

from fastdetr.models.detector import Detector
from fastdetr.runtime.files import read_json, replacing, write_json
from fastdetr.training.config import TrainConfig
from fastdetr.weights.tensors import locate

CHECKPOINT, _SETTINGS = "checkpoint.pth", "run.json"
_OUR_FILES = (_SETTINGS, CHECKPOINT, "log.txt", "last", "best")
# These change how a run is carried out, not which run it is.
_INCIDENTAL = {"output_dir", "device", "num_workers", "cuda_graphs", "activation_checkpointing", "tensorboard"}
_INCIDENTAL |= {"log_every", "checkpoint_minutes", "world_size", "dist_url", "resume"}


def plain_settings(config: TrainConfig) -> dict[str, Any]:
    return {
        name: str(value.resolve()) if isinstance(value, Path) else value
        for name, value in dataclasses.asdict(config).items()
    }


class RunFolder:
    def __init__(self, config: TrainConfig) -> None:
        if config.output_dir is None:
            raise ValueError("training needs an output_dir")
        self.path, self.settings = config.output_dir, plain_settings(config)
        self.checkpoint = self.path / "last" / CHECKPOINT

    def checkpoint_to_continue(self) -> Path | None:
        """Raises rather than let this run overwrite another."""
        asked = resolve_checkpoint(self.settings["resume"]) if self.settings["resume"] else None
        if asked and self.path.resolve() in asked.resolve().parents:
            return asked if asked.is_file() and not self.checkpoint.exists() else self.checkpoint
        if not any((self.path / name).exists() for name in _OUR_FILES):
            return asked
        advice = "choose another output_dir, or pass it as resume to continue that run"
        if not (self.path / _SETTINGS).exists():
            raise FileExistsError(f"{self.path} holds another run; {advice}")
        theirs = read_json(self.path / _SETTINGS)
        for name, value in self.settings.items():
            if (name not in _INCIDENTAL or (name == "resume" and asked)) and theirs.get(name) != value:
                raise FileExistsError(
                    f"{self.path} holds another run, with {name} {theirs.get(name)} and not {value}; {advice}"
                )
        return self.checkpoint if self.checkpoint.exists() else asked

    def claim(self) -> None:
        write_json(self.path / _SETTINGS, self.settings)

    def save(self, name: str, model: Detector, state: dict[str, Any] | None = None) -> None:
        """Each file is replaced whole and stands by itself, and a new folder appears complete."""
        final = self.path / name
        folder = final if final.exists() else self.path / f".{name}.partial"
        model.save_pretrained(folder)
        if state is not None:
            with replacing(folder / CHECKPOINT) as temporary:
                torch.save(state, temporary)
        if folder != final:
            folder.rename(final)
        link = self.path / CHECKPOINT
        if state is not None and self.settings["coco_path"] and not link.exists():  # where the original keeps it
            link.symlink_to(Path(name, CHECKPOINT))

    def adopt_best(self, stage: Path) -> None:
        if not (self.path / "best").exists():
            shutil.copytree(stage / "best", self.path / ".best.partial", dirs_exist_ok=True).rename(self.path / "best")


def resolve_checkpoint(source: str) -> Path:
    path = locate(source)
    return next((file for file in (path / "last" / CHECKPOINT, path / CHECKPOINT) if file.is_file()), path)

"""The trainer's entry point, for Python and for the command."""

import contextlib
from pathlib import Path

from torch import nn

from fastdetr.data.loader import Transforms
from fastdetr.data.own_dataset import UserDataset
from fastdetr.models.detector import Detector
from fastdetr.models.families import STAGED
from fastdetr.runtime.files import JsonObject
from fastdetr.training import stored_settings
from fastdetr.training.checkpoint import CHECKPOINT, Checkpoint, find_checkpoint
from fastdetr.training.config import TrainConfig
from fastdetr.training.evaluate_only import evaluate_only
from fastdetr.training.ranks import Ranks
from fastdetr.training.recipes import completed
from fastdetr.training.run import Run, UserParts
from fastdetr.training.run_data import UserData
from fastdetr.training.run_folder import RunFolder
from fastdetr.training.stages import train_in_stages
from fastdetr.weights.pretrained import family_of_weights


class Trainer:
    """Trains a detector. docs/training.md describes the settings and the output.

    Args:
        config: the settings.
        model: a fastdetr model to train in place. By default `config` says how to make one.
        train_data, val_data: Datasets of (image, target), in place of the splits of `config.data`.
        transforms: torchvision's `transforms.v2` on (image, target), in place of the augmentation.
        backbone: a module from normalised images to one feature map, with `num_channels`, in place of the ResNet.
    """

    def __init__(
        self,
        config: TrainConfig,
        model: Detector | None = None,
        train_data: UserDataset | None = None,
        val_data: UserDataset | None = None,
        *,
        transforms: Transforms | None = None,
        backbone: nn.Module | None = None,
    ) -> None:
        config.check()
        if model is not None and not isinstance(model, Detector):
            raise TypeError(
                f"model must come from fastdetr, not be a {type(model).__name__}; pass your own network as backbone"
            )
        self.config = config
        self.model = model
        self._parts = UserParts(model, UserData(train_data, val_data), transforms, backbone)

    def fit(self) -> JsonObject:
        """Trains, or continues to, and returns the last line of log.txt. `self.model` then has the last weights."""
        config = self._with_own_parts(self.config)
        ranks = Ranks(config.device, config.dist_url)
        if config.eval:
            self.model, metrics = evaluate_only(config, self._parts, ranks)
            return metrics

        config = _with_settings_of_resumed_run(config)
        if config.output_dir is None:
            raise ValueError("training needs an output_dir")
        folder = RunFolder(config.output_dir)
        config = _with_model_of_weights(config, folder)
        with folder.locked() if ranks.is_first else contextlib.nullcontext():
            if config.model in STAGED:
                self.model, result = train_in_stages(config, folder, self._parts, ranks)
                return result
            run = Run(completed(config), folder, self._parts, ranks)
            self.model = run.model
            return run.train()

    def _with_own_parts(self, config: TrainConfig) -> TrainConfig:
        settings = config.given()
        if self._parts.model is not None:
            settings |= {"model": self._parts.model.config.architecture, "masks": self._parts.model.config.masks}
        if self._parts.transforms is not None:
            settings.setdefault("augmentation", "none")
        return TrainConfig(**settings)


def _with_model_of_weights(config: TrainConfig, folder: RunFolder) -> TrainConfig:
    """Unless a model is named, it is the one that the starting weights hold."""
    weights = config.resume or config.frozen_weights or config.weights
    if "model" in config.given() or weights is None or weights == "none":
        return config
    if folder.checkpoint.exists() and (stored := folder.settings()):  # they may be gone, and are no longer needed
        return config.changed(model=stored["model"])
    return config.changed(model=family_of_weights(find_checkpoint(weights) if config.resume else weights))


def _with_settings_of_resumed_run(config: TrainConfig) -> TrainConfig:
    """If `resume` names a run of ours, its settings apply, and a run's folder is its own output_dir."""
    if config.resume is None:
        return config
    path = Path(config.resume).expanduser()
    if path.name == CHECKPOINT and path.resolve().parent.name == "last":
        path = path.resolve().parent
    if path.name == "last" and (path / CHECKPOINT).exists() and stored_settings.of_run(path.parent):
        path = path.parent
    if path.is_dir() and (stored := stored_settings.of_run(path)):
        return stored_settings.restored(stored, config).changed(output_dir=config.output_dir or path)
    file = find_checkpoint(config.resume) if path.is_dir() else path
    if file.is_file() and (stored := Checkpoint(file).settings):
        return stored_settings.restored(stored, config)
    return config

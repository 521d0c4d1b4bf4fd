"""One run of training, from its data to its last checkpoint."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from fastdetr.data.loader import Transforms
from fastdetr.data.summary import some_names
from fastdetr.models.detector import Detector
from fastdetr.runtime.devices import pick_dtype
from fastdetr.runtime.files import JsonObject
from fastdetr.runtime.log import logger
from fastdetr.training import logs, run_data, starting_model, stored_settings
from fastdetr.training.checkpoint import Checkpoint, Position, contents_of
from fastdetr.training.config import ResolvedConfig, TrainConfig
from fastdetr.training.loop import Loop
from fastdetr.training.objective import Objective
from fastdetr.training.ranks import Ranks
from fastdetr.training.run_folder import RunFolder
from fastdetr.training.signals import Signals
from fastdetr.training.validation import Validation, samples_for
from fastdetr.weights.tensors import load_exactly, state_of

_SHARE_WITHOUT_ZOOM = 8  # as in D-FINE, the last eighth of a run sees whole images


class UserParts(NamedTuple):
    """The objects that a Trainer was given beside its config."""

    model: Detector | None
    data: run_data.UserData
    transforms: Transforms | None
    backbone: nn.Module | None


def placed(model: Detector, config: TrainConfig, ranks: Ranks) -> Detector:
    """Returns the model on this rank's device, with its config up to date and at the wanted image size."""
    model.to(ranks.device)
    model.config = model.live_config()
    if config.image_size:
        model.config = model.config.changed(image_size=config.image_size)
    return model


class Run:
    """Making one checks the folder, the data and the classes, and writes nothing. `train` does the rest."""

    def __init__(self, config: ResolvedConfig, folder: RunFolder, parts: UserParts, ranks: Ranks) -> None:
        self.config = config
        self.folder = folder
        self.ranks = ranks
        self.signals = Signals()
        path = folder.checkpoint_to_continue(config)
        checkpoint = None if path is None else Checkpoint(path)
        self.selection = run_data.select(config, parts.data, checkpoint)
        torch.manual_seed(config.seed)
        self.model = placed(self._model(parts, checkpoint), config, ranks)
        self.loop = self._loop(parts.transforms)
        self.position = self._position(checkpoint)
        self.validation = Validation(self.loop, self.selection, folder, self.position)

        self.continues_own_checkpoint = path == folder.checkpoint
        if self.continues_own_checkpoint:
            self.validation.take_logged_scores(logs.read_lines(folder.log))
        else:
            self.position.best = None  # that model is in another folder
        self.best_is_stale = self._best_is_stale()
        self.position.best_was_scored_on = self.validation.digest
        ranks.wait()  # every rank has seen the folder as it was

    def train(self, before_first_step: Callable[[], None] | None = None) -> JsonObject:
        """Trains the remaining epochs, and returns the last line of the log.

        `before_first_step` is called on the first rank, if there is anything left to train.
        """
        position = self.position
        has_epochs_left = position.epoch < self.config.epochs
        if not (has_epochs_left or position.awaits_validation or self.best_is_stale):
            return self._already_finished()
        run_logs = None
        if self.ranks.is_first:
            if before_first_step is not None and has_epochs_left:
                before_first_step()
            run_logs = self._open_folder()

        if self.best_is_stale:
            self.validation.choose_best_again()
        with self.signals.deferred():
            # A kill during the last save may have left its model behind its checkpoint.
            if self.best_is_stale or position.awaits_validation:
                self._save_last()
            self._validate_if_due(run_logs)
            while position.epoch < self.config.epochs:
                self._train_epoch(run_logs)
                self._validate_if_due(run_logs)
        logger.info(f"done: the best model is in {self.folder.best}")
        return position.history[-1] if position.history else {}

    def _model(self, parts: UserParts, checkpoint: Checkpoint | None) -> Detector:
        train = self.selection.train
        if parts.model is not None:
            if checkpoint is not None:
                load_exactly(parts.model, state_of(checkpoint.contents), checkpoint.path)
            return parts.model
        if checkpoint is None:
            return starting_model.new_model(self.config, train, parts.backbone)
        model = starting_model.stored_model(self.config, checkpoint.path, parts.backbone)
        starting_model.take_class_ids(model, self.config, train)
        return model

    def _loop(self, transforms: Transforms | None) -> Loop:
        config = self.config
        model = self.model
        if config.frozen_weights:
            model.freeze_all_but_mask_head()
        if config.lr_backbone == 0:
            model.backbone_body().requires_grad_(False)
        model.set_activation_checkpointing(config.activation_checkpointing)

        samples = samples_for(model, self.selection.train, config.augmentation, config.seed)
        samples.transforms = transforms
        samples.zooming_epochs = config.epochs - config.epochs // _SHARE_WITHOUT_ZOOM
        names = samples.split.classes.names
        unknown = [name for name, label in zip(names, samples.label_of_class, strict=True) if label < 0]
        if unknown:
            raise ValueError(
                f"the model has no class for {some_names(unknown)}; start a new run from its weights, "
                "or load it with class_names set to the data's"
            )
        criterion = model.build_criterion(config).to(self.ranks.device)
        dtype = pick_dtype(config.precision, self.ranks.device, training=True)
        return Loop(config, Objective(model, criterion, dtype), samples, self.ranks)

    def _position(self, checkpoint: Checkpoint | None) -> Position:
        position = Position(epoch=self.config.start_epoch)
        train_images = len(self.selection.train)
        if checkpoint is not None and checkpoint.has_optimizer:
            self.loop.optimization.load_state_dict(checkpoint.contents)
            position = checkpoint.position()
            if checkpoint.settings is None:  # the original keeps its history only in its log
                position.history = logs.read_lines(self.folder.log)
            has_same_steps = (
                position.images_per_step == self.loop.images_per_step
                and position.train_images in (None, train_images)
                and position.step_in_epoch <= self.loop.steps_per_epoch
            )
            if not has_same_steps:
                position.restart_epoch()
            logger.info(
                f"resuming from {checkpoint.path} after {position.epoch} epochs and {position.step_in_epoch} steps"
            )
        position.images_per_step = self.loop.images_per_step
        position.train_images = train_images
        return position

    def _best_is_stale(self) -> bool:
        """Whether `position.best` is no longer the score of `best/` on the validation images."""
        if not self.folder.best.exists():
            return self.position.best is not None
        if not self.continues_own_checkpoint:
            return True
        if self.position.best_was_scored_on is None:  # release 0.1 did not say
            settings = self.folder.settings()
            return settings is None or bool(stored_settings.differences(settings, self.config))
        return self.position.best_was_scored_on != self.validation.digest

    def _already_finished(self) -> JsonObject:
        logger.warning(
            f"this run has already finished its {self.config.epochs} epochs; "
            "to go on, pass it as resume with more epochs"
        )
        history = self.position.history
        if self.ranks.is_first and self.continues_own_checkpoint and history != logs.read_lines(self.folder.log):
            logs.write_lines(self.folder.log, history)
        return history[-1] if history else {}

    def _open_folder(self) -> logs.Logs:
        if not self.continues_own_checkpoint:  # otherwise its settings change with its next checkpoint
            self.folder.write_settings(self.config, self.selection.record)
        self.folder.renumber_best(self.model.config.class_ids)
        return logs.Logs(self.folder, self.position, self.loop.step_number(self.position), self.config.tensorboard)

    def _train_epoch(self, run_logs: logs.Logs | None) -> None:
        position = self.position
        for stopping in self.loop.run_epoch(position, self.signals, run_logs):
            self._save_last()
            if stopping:
                self.signals.stop()
        position.history.append(
            {
                "train_lr": self.loop.rate(position),
                **logs.loss_entries("train", position.means(), self.loop.loss_weights),
                "epoch": position.epoch,
                "n_parameters": sum(parameter.numel() for parameter in self.loop.optimization.parameters),
            }
        )
        position.next_epoch()
        if position.epoch % self.config.eval_every == 0 or position.epoch == self.config.epochs:
            position.awaits_validation = True
            self._save_last()

    def _validate_if_due(self, run_logs: logs.Logs | None) -> None:
        if self.position.awaits_validation:
            with self.signals.immediate():
                self.validation.run(run_logs)

    def _save_last(self) -> None:
        if self.ranks.is_first:
            record = self.selection.record
            settings = self.folder.write_settings(self.config, record)
            contents = contents_of(self.loop.optimization, self.position, settings, record)
            self.folder.save("last", self.validation.model, record, checkpoint=contents)
            if self.config.coco_path:
                self.folder.link_checkpoint()
        self.ranks.wait()
        self.loop.saved_at = time.monotonic()

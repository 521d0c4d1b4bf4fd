import argparse
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastdetr.data.augmentation import Augmentation
from fastdetr.data.loader import Samples, load
from fastdetr.data.split import Split, some_names
from fastdetr.evaluation.report import Report
from fastdetr.inference.evaluate import evaluate, labels_of_classes, write_report
from fastdetr.inference.predictor import Predictor
from fastdetr.models import storage
from fastdetr.models.detector import Detector
from fastdetr.runtime.devices import pick_dtype
from fastdetr.runtime.log import logger
from fastdetr.training import logs as log_files
from fastdetr.training.loop import Loop
from fastdetr.training.objective import Objective
from fastdetr.training.ranks import Ranks
from fastdetr.training.recipes import completed
from fastdetr.training.run_folder import RunFolder, resolve_checkpoint
from fastdetr.training.setup import read_data, starting_model
from fastdetr.training.signals import deferred_signals, stop
from fastdetr.training.tally import Position
from fastdetr.weights.tensors import load_exactly, read_file, state_of


@dataclasses.dataclass
class Run:
    """One stage of training, from its data to its last checkpoint."""

    config: Any
    model: Detector | None
    data: tuple[Any, Any]
    transforms: Callable[..., Any] | None
    backbone: nn.Module | None

    def __post_init__(self) -> None:
        self.config = completed(self.config)
        self.ranks = Ranks(self.config.device, self.config.dist_url)

    def _prepare(self, checkpoint: Path | None) -> Detector:
        config = self.config
        self.train_split, self.val_split = read_data(config, *self.data)
        torch.manual_seed(config.seed)
        if self.model is None:
            self.model = starting_model(config, self.train_split, self.backbone, checkpoint)
        elif checkpoint is not None:
            load_exactly(self.model, state_of(read_file(checkpoint)), checkpoint)
        model = self.model.to(self.ranks.device)
        model.config = model.live_config()
        if config.image_size:
            model.config = model.config.changed(image_size=config.image_size)
        return model

    def evaluate_only(self) -> dict[str, Any]:
        model = self._prepare(resolve_checkpoint(self.config.resume) if self.config.resume else None)
        report, _ = self._evaluate(model)
        logger.info(report.summary())
        if self.config.output_dir and self.ranks.is_first:
            write_report(report, self.config.output_dir)
        return log_files.metric_entries(report.metrics)

    def train(self) -> dict[str, Any]:
        config, self.folder = self.config, RunFolder(self.config)
        checkpoint = self.folder.checkpoint_to_continue()
        self.loop = self._make_loop(self._prepare(checkpoint))
        position = self.position = self._restore(checkpoint)
        self.ranks.wait()  # every rank has seen the folder as it was
        if position.epoch >= config.epochs:
            logger.warning(
                f"this run has already finished its {config.epochs} epochs; "
                "to go on, pass it as resume with more epochs"
            )
            if (
                self.ranks.is_first
                and checkpoint == self.folder.checkpoint
                and position.history != log_files.read_lines(self.folder.path / "log.txt")
            ):
                log_files.write_lines(self.folder.path / "log.txt", position.history)
            return position.history[-1] if position.history else {}
        self.logs = None
        if self.ranks.is_first:
            self.folder.claim()
            self.logs = log_files.Logs(self.folder.path, self.loop.step_number(position), config.tensorboard)
        with deferred_signals() as signals:
            while position.epoch < config.epochs:
                for stopping in self.loop.run_epoch(position, signals, self.logs):
                    self._save_last()
                    if stopping:
                        stop(signals)
                self._end_epoch()
            if signals:
                stop(signals)
        logger.info(f"done: the best model is in {self.folder.path / 'best'}")
        return position.history[-1]

    def _make_loop(self, model: Detector) -> Loop:
        config = self.config
        if config.frozen_weights:
            model.get_submodule("detr").requires_grad_(False)
        if config.lr_backbone == 0:
            model.resnet().requires_grad_(False)
        model.set_activation_checkpointing(config.activation_checkpointing)
        samples = self._samples(model, self.train_split, config.augmentation)
        samples.transforms = self.transforms
        unknown = [
            name for name, label in zip(samples.split.classes.names, samples.label_of_class, strict=True) if label < 0
        ]
        if unknown:
            raise ValueError(
                f"the model has no class for {some_names(unknown)}; load it with class_names set to the data's"
            )
        dtype = pick_dtype(config.precision, self.ranks.device, training=True)
        return Loop(
            config, Objective(model, model.build_criterion(config).to(self.ranks.device), dtype), samples, self.ranks
        )

    def _samples(self, model: Detector, split: Split, augmentation: str) -> Samples:
        labels = torch.tensor(labels_of_classes(split.classes, model.config))
        recipe = Augmentation.named(augmentation, model.config, lines=split.key == "lines")
        return Samples(split, labels, recipe, self.config.seed, model.config.masks, model.needs_proposals)

    def _restore(self, checkpoint: Path | None) -> Position:
        position = Position(epoch=self.config.start_epoch)
        state = read_file(checkpoint) if checkpoint else {}
        if "optimizer" in state:
            self.loop.optimization.load_state_dict(state)
            position = Position(**state["position"]) if "position" in state else Position(epoch=state["epoch"] + 1)
            if "position" not in state:
                position.history = log_files.read_lines(self.folder.path / "log.txt")
            if checkpoint != self.folder.checkpoint:
                position.best = None  # that model is in another folder
            if (
                position.images_per_step != self.loop.images_per_step
            ):  # the steps have changed, so the epoch starts over
                position.step_in_epoch, position.sums, position.counted_steps = 0, {}, 0
            logger.info(f"resuming from {checkpoint} after {position.epoch} epochs and {position.step_in_epoch} steps")
        position.images_per_step = self.loop.images_per_step
        return position

    def _kept_model(self) -> Detector:
        return self.loop.optimization.averaged or self.loop.objective.model

    def _save_last(self) -> None:
        if self.ranks.is_first:
            model = self.loop.objective.model
            state = {
                "model": model.state_dict(),
                **self.loop.optimization.state_dict(self.position.epoch),
                "epoch": self.position.epoch - 1,
                "args": argparse.Namespace(**self.folder.settings),
                "config": storage.stored_config(model.live_config()),
                "position": dataclasses.asdict(self.position),
            }
            self.folder.save("last", self._kept_model(), state)
        self.loop.saved_at = time.monotonic()

    def _evaluate(self, model: Detector) -> tuple[Report, Predictor]:
        # The weights change between evaluations, so graphs would have to be captured anew each time.
        predictor = Predictor(model, device=self.ranks.device, precision=self.config.precision, cuda_graphs=False)
        return evaluate(predictor, self.val_split, self.ranks.host_group), predictor

    def _end_epoch(self) -> None:
        config, position, step = self.config, self.position, self.loop.step_number(self.position)
        weights = getattr(self.loop.objective.criterion, "weight_dict", {})
        entry: dict[str, Any] = {
            "train_lr": self.loop.rate(position),
            **log_files.loss_entries("train", position.means(), weights),
        }
        trained = sum(parameter.numel() for parameter in self.loop.optimization.parameters)
        closing = {"epoch": position.epoch, "n_parameters": trained}
        if (position.epoch + 1) % config.eval_every and position.epoch + 1 < config.epochs:
            position.history.append(entry | closing)
            position.next_epoch()
            return
        if config.coco_path and config.model == "detr":
            entry |= log_files.loss_entries("test", self._validation_losses(), weights)
        report, predictor = self._evaluate(self._kept_model())
        position.history.append(entry | log_files.metric_entries(report.metrics) | closing)
        logger.info(
            f"epoch {position.epoch + 1}/{config.epochs}  loss "
            f"{entry.get('train_loss', float('nan')):.3f}  {report.summary()}"
        )
        if position.best is None or report.metrics[report.headline] >= position.best:
            position.best = report.metrics[report.headline]
            if self.ranks.is_first:
                self.folder.save("best", self._kept_model())
        position.next_epoch()
        self._save_last()
        if self.logs:
            log_files.write_lines(self.folder.path / "log.txt", position.history)
            self.logs.evaluation(position.history, report, predictor, step)
        self.ranks.wait()

    @torch.no_grad()
    def _validation_losses(self) -> dict[str, float]:
        """For the original's test_loss keys, with each batch normalised by its own targets."""
        objective, size, device = self.loop.objective.eval(), self.config.batch_size, self.ranks.device
        batches = [
            list(range(first, min(first + size, len(self.val_split)))) for first in range(0, len(self.val_split), size)
        ]
        samples = self._samples(objective.model, self.val_split, "none")
        own = batches[self.ranks.rank :: self.ranks.count]
        # A run resumed after an epoch's last step learns the losses' names only here, so every rank runs a batch.
        rows = [
            objective(batch.to(device), torch.full((), max(1.0, sum(batch.counts)), device=device))[1]
            for batch in load(samples, 0, own or batches[:1], self.loop.workers, self.loop.on_gpu)
        ]
        total = torch.stack(rows)[: len(own)].sum(0)
        return {
            name: value / len(batches)
            for name, value in zip(objective.names, self.ranks.add_up(total.tolist()), strict=True)
        }

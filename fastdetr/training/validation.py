"""Scoring a model during its run, and keeping `best/` the best that the run has had."""

import copy
import json

import torch

from fastdetr.data.augmentation import Augmentation
from fastdetr.data.identity import fingerprint_of
from fastdetr.data.loader import Samples, load
from fastdetr.data.selection import Selection
from fastdetr.data.split import Split
from fastdetr.evaluation.report import Report, headline_metric
from fastdetr.inference.evaluate import check_classes, evaluate, labels_of_classes
from fastdetr.inference.predictor import Predictor
from fastdetr.models import storage
from fastdetr.models.detector import Detector
from fastdetr.runtime.files import JsonObject, read_json
from fastdetr.runtime.log import logger
from fastdetr.training import logs
from fastdetr.training.checkpoint import Position
from fastdetr.training.config import TrainConfig
from fastdetr.training.loop import Loop
from fastdetr.training.optimization import running_statistics
from fastdetr.training.ranks import Ranks
from fastdetr.training.recipes import recipe_for
from fastdetr.training.run_folder import RunFolder
from fastdetr.weights.tensors import load_exactly, read_file


def samples_for(model: Detector, split: Split, augmentation: str, seed: int) -> Samples:
    """Returns a split's batches as `model` takes them, with the named augmentation."""
    return Samples(
        split,
        label_of_class=torch.tensor(labels_of_classes(split.classes, model.config)),
        augmentation=Augmentation.named(augmentation, model.config, lines=split.key == "lines"),
        seed=seed,
        masks=model.config.masks,
        proposals=model.needs_proposals,
    )


def predictor_for(model: Detector, config: TrainConfig, ranks: Ranks) -> Predictor:
    """Returns a Predictor for one evaluation. It has no graphs, since they would serve only these weights."""
    return Predictor(model, device=ranks.device, precision=config.precision, cuda_graphs=False)


class Validation:
    """Validates the model of `loop`, or its average, and records the results in `position`. All ranks must call."""

    def __init__(self, loop: Loop, selection: Selection, folder: RunFolder, position: Position) -> None:
        self.loop = loop
        self.split = selection.val
        self.record = selection.record
        self.folder = folder
        self.position = position
        config = self.model.config
        check_classes(self.split, config)
        self.metric = headline_metric(self.split, masks=config.masks, panoptic=config.stuff_classes is not None)
        self.digest = _digest(selection)

    @property
    def model(self) -> Detector:
        """The model that is scored and saved."""
        averaged = self.loop.optimization.averaged
        return self.loop.objective.model if averaged is None else averaged

    def run(self, run_logs: logs.Logs | None) -> None:
        """Scores the epoch that has just ended, saves the model if it is the best, and then writes the logs."""
        config = self.loop.config
        entry = self.position.history[-1]
        # Each rank has seen other images, and all must score the model that the first one saves.
        self.loop.ranks.copy_from_first(running_statistics(self.model))
        if recipe_for(config).logs_validation_losses:
            entry |= logs.loss_entries("test", self._losses(), self.loop.loss_weights)
        predictor = predictor_for(self.model, config, self.loop.ranks)
        report = evaluate(predictor, self.split, self.loop.ranks.host_group)
        entry |= logs.metric_entries(report.metrics)
        loss = entry.get("train_loss", float("nan"))
        logger.info(f"epoch {self.position.epoch}/{config.epochs}  loss {loss:.3f}  {report.summary()}")
        if self.position.best is None or report.metrics[self.metric] >= self.position.best:
            self._keep(report)
        self.position.awaits_validation = False
        if run_logs is not None:
            run_logs.evaluation(self.position.history, report, predictor, self.loop.step_number(self.position))
        self.loop.ranks.wait()

    def take_logged_scores(self, log: list[JsonObject]) -> None:
        """A checkpoint is saved before its epoch is validated. If that was then done, its scores are in the log."""
        position = self.position
        if not (position.awaits_validation and log and log[-1].items() > position.history[-1].items()):
            return
        position.history[-1] = log[-1]
        position.awaits_validation = False
        score = log[-1][f"test_{self.metric}"]
        position.best = score if position.best is None else max(position.best, score)

    def choose_best_again(self) -> None:
        """For a `best/` that is gone, or whose score is not from these images. The last epoch's model competes."""
        self.position.best = None
        if self.folder.best.exists():
            best = copy.deepcopy(self.model)
            load_exactly(best, read_file(self.folder.best), self.folder.best)
            best.config = storage.read_config(read_json(self.folder.best / storage.CONFIG))
            self.position.best = self._score(best).metrics[self.metric]
            logger.info(f"the best model so far has {self.metric} {self.position.best:.3f} on {self.split.name}")
        if self.position.step_in_epoch == 0 and not self.position.awaits_validation:
            report = self._score(self.model)
            if self.position.best is None or report.metrics[self.metric] > self.position.best:
                self._keep(report)

    def _score(self, model: Detector) -> Report:
        ranks = self.loop.ranks
        return evaluate(predictor_for(model, self.loop.config, ranks), self.split, ranks.host_group)

    def _keep(self, report: Report) -> None:
        self.position.best = report.metrics[self.metric]
        if self.loop.ranks.is_first:
            self.folder.save("best", self.model, self.record)

    @torch.no_grad()
    def _losses(self) -> dict[str, float]:
        """For the original's test_loss keys, with each batch normalised by its own targets."""
        loop = self.loop
        objective = loop.objective.eval()
        indices = list(range(len(self.split)))
        batches = [indices[first : first + loop.config.batch_size] for first in indices[:: loop.config.batch_size]]
        own = batches[loop.ranks.rank :: loop.ranks.count]
        samples = samples_for(objective.model, self.split, "none", loop.config.seed)
        rows = []
        # A run resumed after an epoch's last step learns the losses' names only here, so every rank runs a batch.
        for batch in load(samples, 0, own or batches[:1], loop.workers, pin=loop.on_gpu):
            num_boxes = torch.full((), max(1.0, sum(batch.counts)), device=loop.ranks.device)
            _, values = objective(batch.to(loop.ranks.device), num_boxes)
            rows.append(values)
        totals = loop.ranks.add_up(torch.stack(rows)[: len(own)].sum(0).tolist())
        return {name: total / len(batches) for name, total in zip(objective.names, totals, strict=True)}


def _digest(selection: Selection) -> str:
    """Changes whenever a score on these images could."""
    split = selection.val
    rows = split.all_objects()
    described = [
        list(selection.record.validation.values()),
        [split.classes.names[label] for label in split.labels[rows]],
    ]
    arrays = (split.object_counts(), split.coords[rows], split.crowd[rows])
    return fingerprint_of(json.dumps(described).encode() + b"".join(array.tobytes() for array in arrays))

"""`train --eval`: scoring a trained model with the trainer's own flags."""

import dataclasses
from pathlib import Path

from fastdetr.data import selection
from fastdetr.data.folder import Dataset
from fastdetr.data.split import Split
from fastdetr.inference.evaluate import check_classes, evaluate, wanted_by, write_report
from fastdetr.models.detector import Detector
from fastdetr.models.families import STAGED, families_of
from fastdetr.runtime.files import JsonObject
from fastdetr.runtime.log import logger
from fastdetr.training import logs, run_data, starting_model, stored_settings
from fastdetr.training.checkpoint import Checkpoint, find_checkpoint
from fastdetr.training.config import TrainConfig
from fastdetr.training.ranks import Ranks
from fastdetr.training.run import UserParts, placed
from fastdetr.training.run_folder import RunFolder
from fastdetr.training.validation import predictor_for
from fastdetr.weights.tensors import load_exactly, state_of


def evaluate_only(config: TrainConfig, parts: UserParts, ranks: Ranks) -> tuple[Detector, JsonObject]:
    """Scores a model, and returns it with its metrics under the keys of log.txt.

    The model is `config.resume`, the user's own, `config.weights`, or else the best one in `config.output_dir`.
    """
    source = _source(config, parts)
    config = _with_data_of_its_run(config, source)
    model = placed(_model(config, parts, source), config, ranks)
    wanted = dataclasses.replace(wanted_by(model), remove_difficult=config.remove_difficult)
    dataset = run_data.open_dataset(config, parts.data, wanted)
    split = _split(config, parts, dataset, source)
    if config.resume and config.coco_path and parts.model is None:
        starting_model.take_class_ids(model, config, split)
    check_classes(split, model.config)

    report = evaluate(predictor_for(model, config, ranks), split, ranks.host_group)
    logger.info(f"{split.name}: {report.summary()}")
    if config.output_dir and ranks.is_first:
        write_report(report, config.output_dir)
    return model, logs.metric_entries(report.metrics)


def _source(config: TrainConfig, parts: UserParts) -> str | Path | None:
    """The weights to score. For the user's own model, they only tell which run it is from."""
    if config.resume:
        last_stages = [RunFolder(Path(config.resume, stages[-1].folder)) for stages in STAGED.values()]
        finished = [folder.checkpoint for folder in last_stages if folder.checkpoint.exists()]
        return finished[0] if finished else find_checkpoint(config.resume)
    best = RunFolder(config.output_dir).best if config.output_dir else None
    if best is not None and best.exists() and (config.weights in (None, "none") or parts.model is not None):
        return best
    if parts.model is not None:
        return None
    weights = starting_model.starting_weights(config, has_own_backbone=parts.backbone is not None)
    if weights is None:
        raise ValueError("there is no trained model to evaluate: give weights or resume")
    return weights


def _with_data_of_its_run(config: TrainConfig, source: str | Path | None) -> TrainConfig:
    if source is None or config.data or config.coco_path or not Path(source).exists():
        return config
    for folder in Path(source).resolve().parents[:2]:  # of OUT/best, or of OUT/last/checkpoint.pth
        if stored := stored_settings.of_run(folder):
            names = (*stored_settings.DATA_SETTINGS, "remove_difficult")
            return TrainConfig(**{name: stored[name] for name in names} | config.given())
    return config


def _model(config: TrainConfig, parts: UserParts, source: str | Path | None) -> Detector:
    model = parts.model
    if model is None:
        assert source is not None
        model = starting_model.stored_model(config, source, parts.backbone)
        if "model" in config.given() and model.family not in families_of(config.model):
            raise ValueError(
                f"{source} is a {model.config.architecture} model, so there is no trained {config.model} to evaluate"
            )
    if config.resume and source is not None:
        contents = Checkpoint(Path(source)).contents
        # A run with `ema` scores and saves its average.
        if contents.get("averaged") or parts.model is not None:
            load_exactly(model, contents.get("averaged") or state_of(contents), source)
    return model


def _split(config: TrainConfig, parts: UserParts, dataset: Dataset, source: str | Path | None) -> Split:
    record = None if source is None else run_data.record_of_weights(source, dataset)
    _, val_split = run_data.named_splits(config, parts.data, dataset)
    if record is None and val_split is None and parts.data.train is not None:
        return selection.for_training(dataset, seed=config.seed).val
    return selection.for_evaluation(dataset, val_split, record)

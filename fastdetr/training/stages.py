"""A model that is trained in stages, such as LETR. Each stage is a run in a folder of its own."""

import functools
from collections.abc import Sequence

from fastdetr.models.detector import Detector
from fastdetr.models.families import STAGED
from fastdetr.models.families.record import Stage
from fastdetr.runtime.files import JsonObject
from fastdetr.training.config import TrainConfig
from fastdetr.training.ranks import Ranks
from fastdetr.training.recipes import completed
from fastdetr.training.run import Run, UserParts
from fastdetr.training.run_folder import RunFolder
from fastdetr.training.stored_settings import is_same_setting


def train_in_stages(
    config: TrainConfig, folder: RunFolder, parts: UserParts, ranks: Ranks
) -> tuple[Detector, JsonObject]:
    """Runs each stage from the best model of the one before, and makes the last one's best that of `folder`.

    It returns the last stage's model and the last line of its log.
    """
    if config.resume and not is_same_setting(config.resume, str(folder.path)):
        raise ValueError(f"a run of {config.model} can be resumed only from its own output_dir, which has its stages")
    stages = STAGED[config.model]
    folders = [RunFolder(folder.path / stage.folder) for stage in stages]
    folder.require_free_for_stages(first_stage=folders[0])
    for index, stage in enumerate(stages):
        previous = folders[index - 1] if index else None
        run = Run(completed(_stage_config(config, stage, folders[index], previous)), folders[index], parts, ranks)
        # Once this stage trains on, the later ones no longer start from its best model.
        result = run.train(before_first_step=functools.partial(_set_aside, folders[index + 1 :]))
        ranks.wait()
    if ranks.is_first:
        folder.adopt_best(folders[-1])
    return run.model, result


def _stage_config(config: TrainConfig, stage: Stage, folder: RunFolder, previous: RunFolder | None) -> TrainConfig:
    whole = completed(config)
    changes = {
        **stage.settings,
        "model": stage.family,
        "epochs": max(1, round(stage.epochs_factor * whole.epochs)),
        "lr": whole.lr / stage.lr_divisor,
        "output_dir": folder.path,
        "resume": folder.path if config.resume and folder.checkpoint.exists() else None,
    }
    if previous is not None:
        changes |= {"weights": previous.best, "backbone_weights": None}
    return config.changed(**changes)


def _set_aside(folders: Sequence[RunFolder]) -> None:
    for folder in reversed(folders):
        folder.set_aside()

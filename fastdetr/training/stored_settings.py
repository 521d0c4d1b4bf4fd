"""A run's settings as run.json and its checkpoints keep them, and how they come back when it is resumed."""

import dataclasses
from pathlib import Path

from fastdetr.models.families import STAGED
from fastdetr.runtime.files import JsonObject, read_json
from fastdetr.runtime.log import logger
from fastdetr.training.config import TrainConfig
from fastdetr.training.recipes import completed, recipe_for

SETTINGS_FILE = "run.json"
DATA_SETTINGS = ("data", "coco_path", "coco_panoptic_path", "dataset_file")
# These belong to one command on one machine, so a resumed run does not get them back.
_OF_THE_COMMAND = {"output_dir", "resume", "eval", "device", "num_workers", "world_size", "dist_url"}
# These change how a run is carried out, and not which run it is.
_INCIDENTAL = _OF_THE_COMMAND | {
    "cuda_graphs",
    "activation_checkpointing",
    "tensorboard",
    "log_every",
    "checkpoint_minutes",
}


def as_stored(config: TrainConfig) -> JsonObject:
    """Returns the settings as plain values, with absolute paths."""
    settings = dataclasses.asdict(config)
    return {name: str(value.resolve()) if isinstance(value, Path) else value for name, value in settings.items()}


def of_run(folder: Path) -> JsonObject | None:
    """Returns the settings of the run in a folder, if it holds one. A run in stages has those of its first."""
    if (folder / SETTINGS_FILE).exists():
        return _read(folder / SETTINGS_FILE)
    for model, stages in STAGED.items():
        if first_stage := _read(folder / stages[0].folder / SETTINGS_FILE):
            return first_stage | {"model": model}
    return None


def differences(stored: JsonObject, config: TrainConfig) -> dict[str, tuple[object, object]]:
    """Returns the stored and the new value of each setting that makes `config` another run."""
    # A setting that was added since counts as stored at its default.
    old = as_stored(completed(TrainConfig(**_known(stored)))) | stored
    new = as_stored(completed(config))
    return {
        name: (old[name], value)
        for name, value in new.items()
        if name not in _INCIDENTAL and not is_same_setting(old[name], value)
    }


def is_same_setting(one: object, other: object) -> bool:
    """Whether two values are equal, or are two spellings of one path."""
    if isinstance(one, str) and isinstance(other, str):
        return Path(one).resolve() == Path(other).resolve()
    return one == other


def restored(stored: JsonObject, config: TrainConfig) -> TrainConfig:
    """Returns a run's own settings, but for those that `config` gives, and logs what that changes."""
    given = config.given()
    own = {name: value for name, value in _known(stored).items() if name not in _OF_THE_COMMAND}
    if given.get("model", own["model"]) != own["model"]:
        raise ValueError(f"{config.resume} is a run of {own['model']}, and cannot go on as {given['model']}")
    if "data" in given or "coco_path" in given:
        own = {name: value for name, value in own.items() if name not in ("data", "coco_path")}
    # A rate that followed `lr` goes on following it.
    following = recipe_for(TrainConfig(**_known(stored))).following_rates(own["lr"])
    own = {name: value for name, value in own.items() if name not in following or value != following[name]}

    result = TrainConfig(**own | given)
    changes = [f"{name} from {old} to {new}" for name, (old, new) in differences(stored, result).items()]
    if changes:
        logger.warning(f"the run keeps its own settings, but changes {', '.join(changes)}")
    return result


def _read(path: Path) -> JsonObject | None:
    """None if there is no such file, or if it is another program's."""
    try:
        stored = read_json(path)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    is_ours = isinstance(stored, dict) and {"model", "output_dir", "lr_backbone"} <= stored.keys()
    return stored if is_ours else None


def _known(stored: JsonObject) -> JsonObject:
    names = {setting.name for setting in dataclasses.fields(TrainConfig)}
    return {name: value for name, value in stored.items() if name in names}

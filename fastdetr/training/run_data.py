"""A run's dataset, and the record of which of its images a model was trained on."""

from pathlib import Path
from typing import NamedTuple

from fastdetr.data import selection
from fastdetr.data.folder import DataFolder, Dataset
from fastdetr.data.layout import Wanted
from fastdetr.data.own_dataset import OwnDataset, UserDataset
from fastdetr.data.record import SplitRecord
from fastdetr.runtime.files import JsonObject, read_json
from fastdetr.training import first_release, stored_settings
from fastdetr.training.checkpoint import Checkpoint
from fastdetr.training.config import TrainConfig
from fastdetr.training.recipes import family_for
from fastdetr.training.run_folder import RECORD_FILE


class UserData(NamedTuple):
    """The Datasets that a Trainer was given, in place of those of `config.data`."""

    train: UserDataset | None = None
    val: UserDataset | None = None


def open_dataset(config: TrainConfig, user_data: UserData, wanted: Wanted) -> Dataset:
    """Returns the config's data folder, or the user's own Datasets as the splits `train` and `val`."""
    key = "lines" if wanted.lines else "boxes"
    dataset = Dataset(wanted=wanted)
    class_names = None
    if user_data.train is not None:
        train = OwnDataset(user_data.train, "train", key)
        dataset.add(train)
        class_names = train.classes.names
    elif user_data.val is None or not config.eval:
        dataset = DataFolder(_data_folder(config), wanted, images_root=config.coco_path)
    if user_data.val is not None:
        dataset.add(OwnDataset(user_data.val, "val", key, class_names))
    return dataset


def named_splits(config: TrainConfig, user_data: UserData, dataset: Dataset) -> tuple[str | None, str | None]:
    """Returns the training and validation splits that the user has chosen, or None for each that is left open."""
    train_split = config.train_split
    val_split = config.val_split
    if config.coco_path:  # the original's, beside any other year's
        train_split = train_split or dataset.name_of("train2017")
        val_split = val_split or dataset.name_of("val2017")
    if user_data.train is not None:
        train_split = "train"
    if user_data.val is not None:
        val_split = "val"
    return train_split, val_split


def select(config: TrainConfig, user_data: UserData, checkpoint: Checkpoint | None) -> selection.Selection:
    """Returns the images that a run trains and validates on. One that goes on from `checkpoint` keeps its own."""
    wanted = Wanted(
        lines=family_for(config).key == "lines",
        masks=config.masks,
        panoptic=config.dataset_file == "coco_panoptic",
        remove_difficult=config.remove_difficult,
    )
    dataset = open_dataset(config, user_data, wanted)
    resumed = inherited = None
    if checkpoint is not None and checkpoint.settings is not None:
        resumed = checkpoint.record or first_release.record_of(checkpoint.settings, dataset)
    elif weights := config.resume or config.frozen_weights or config.weights:
        inherited = record_of_weights(weights, dataset)
    train_split, val_split = named_splits(config, user_data, dataset)
    return selection.for_training(
        dataset, seed=config.seed, train_split=train_split, val_split=val_split, resumed=resumed, inherited=inherited
    )


def record_of_weights(weights: str | Path, dataset: Dataset) -> SplitRecord | None:
    """Returns the split of the run that made a local model or checkpoint, if that is known."""
    path = Path(weights).expanduser()
    if path.suffix == ".safetensors":
        path = path.parent
    if (path / RECORD_FILE).is_file():
        return SplitRecord.from_json(read_json(path / RECORD_FILE))
    settings = None
    if path.is_file():
        checkpoint = Checkpoint(path)
        if checkpoint.record is not None:
            return checkpoint.record
        settings = checkpoint.settings
    elif path.is_dir():
        run = path.resolve().parent
        settings = stored_settings.of_run(run)
        if settings is not None and (run / RECORD_FILE).is_file():  # a model that the user has saved there
            return SplitRecord.from_json(read_json(run / RECORD_FILE))
    if settings is None or not _may_be_its_data(settings, dataset):
        return None
    return first_release.record_of(settings, dataset)


def _may_be_its_data(settings: JsonObject, dataset: Dataset) -> bool:
    """Without a record there is only the data's path to go by. If nothing is there now, it has been moved."""
    stored = settings["data"] or settings["coco_path"]
    if not stored or not dataset.root:
        return not stored and not dataset.root
    return not Path(stored).exists() or Path(stored).is_relative_to(Path(dataset.root).resolve())


def _data_folder(config: TrainConfig) -> Path:
    if config.dataset_file == "coco_panoptic" and config.coco_panoptic_path:
        return config.coco_panoptic_path
    folder = config.data or config.coco_path
    if folder is None:
        raise ValueError(f"there is nothing to {'evaluate' if config.eval else 'train'} on: give data, a folder")
    return folder

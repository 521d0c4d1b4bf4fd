"""The one place that decides which images are trained on and which are scored, and keeps the two apart."""

from typing import NamedTuple

import numpy as np

from fastdetr.data.checks import check, summarise
from fastdetr.data.folder import Dataset
from fastdetr.data.hold_out import held_out
from fastdetr.data.layout import role_of
from fastdetr.data.overlap import Images, augmented_copies, shared_with
from fastdetr.data.record import HELD_OUT, Side, SplitRecord, real_root
from fastdetr.data.split import Split
from fastdetr.data.summary import counted


class Selection(NamedTuple):
    """A run's images. The two splits share none, unless the user has asked to validate on the training split."""

    train: Split
    val: Split
    record: SplitRecord


def for_training(
    dataset: Dataset,
    *,
    seed: int,
    train_split: str | None = None,
    val_split: str | None = None,
    resumed: SplitRecord | None = None,
    inherited: SplitRecord | None = None,
) -> Selection:
    """Chooses, checks and summarises a run's training and validation images.

    Args:
        seed: decides which images are held out, if the dataset has no validation split.
        train_split, val_split: the splits that the user has named.
        resumed: the record of the run so far. Each of its images stays on its side.
        inherited: the record of the run that made the starting weights. Validation avoids what that trained on.
    """
    train = Images.of(dataset.read(train_split or _training_name(dataset, resumed)), dataset)
    check(train.split)
    remarks: list[str] = []
    val = _declared_validation(dataset, train, val_split, resumed, remarks)
    train = _without_scored_images(dataset, train, val, remarks)
    learnt: dict[str, str] = {}
    if val is None:
        held = held_out(dataset, train, seed, resumed, inherited, remarks)
        train, val = train.only(~held), train.only(held, HELD_OUT)
    elif resumed is not None and val.split.name != train.split.name and not _validates_on_training(resumed):
        val = _without_trained_images(val, resumed, trust_paths=resumed.is_of(dataset.root), remarks=remarks)
    elif inherited is not None and val.split.name != train.split.name:
        val, learnt = _without_learnt_images(val, inherited, inherited.is_of(dataset.root), remarks)

    _require_objects(train.split, remarks)
    if len(val.split.trained_rows(val.split.all_objects())) == 0:
        remarks.append(f"the {val.split.name} images have no objects to score, so the best model will be the last")
    for name in dataset.names:
        if name not in (train.split.name, val.split.name):
            source = dataset.layout.sources.get(name)
            remarks.append(f"the {name} split is not used" + (f" ({source})" if source else ""))
    summarise(dataset, [train.split, val.split], remarks)

    record = SplitRecord(
        data=real_root(dataset.root),
        train_split=train.split.name,
        val_split=val.split.name,
        validation=dict(val.identities),
        training=_trained_before(resumed, val) | learnt | dict(train.identities),
    )
    return Selection(train.split, val.split, record)


def for_evaluation(dataset: Dataset, split: str | None = None, record: SplitRecord | None = None) -> Split:
    """Chooses, checks and summarises the images to score.

    They are those of `split`; by default of the validation split, or else the test split, or else the only one.
    With the `record` of the model's run, what it trained on is left out, unless `split` names a training split.
    """
    if record is not None and split == HELD_OUT:
        chosen = dataset.read(record.train_split)
        split = None
    else:
        name = split or _validation_name(dataset, record) or dataset.name_of("test")
        chosen = dataset.read(name or _training_name(dataset, record))
    check(chosen)
    remarks: list[str] = []
    if record is not None:
        chosen = _unseen_images(dataset, Images.of(chosen, dataset), record, split is not None, remarks).split
    elif split is None and role_of(chosen.name) not in ("val", "test"):
        remarks.append(f"there is no validation split, and no record of a hold-out, so all of {chosen.name} is scored")
    summarise(dataset, [chosen], remarks)
    return chosen


def _validation_name(dataset: Dataset, record: SplitRecord | None) -> str | None:
    if record is not None and record.val_split in dataset.names:
        return record.val_split
    return dataset.name_of("val")


def _training_name(dataset: Dataset, record: SplitRecord | None) -> str:
    """A split without a role, such as CVAT's `default`, comes before one that is meant for scoring."""
    if record is not None and record.train_split in dataset.names:
        return record.train_split
    if name := dataset.name_of("train", "trainval"):
        return name
    candidates = [name for name in dataset.names if role_of(name) is None] or dataset.names
    if len(candidates) > 1:
        raise ValueError(f"{dataset} has no train split; it has {', '.join(dataset.names)}, so name the one to use")
    return candidates[0]


def _declared_validation(
    dataset: Dataset, train: Images, wish: str | None, resumed: SplitRecord | None, remarks: list[str]
) -> Images | None:
    """The dataset's own validation split, or None if images must be held out."""
    if wish is None and resumed is not None and resumed.val_split == HELD_OUT and resumed.is_of(dataset.root):
        return None
    name = wish or _validation_name(dataset, resumed)
    if name is None or (wish is None and name == train.split.name):
        return None
    val = Images.of(dataset.read(name), dataset)
    check(val.split)
    if not shared_with(train, val).all():
        return val
    if wish is None:
        remarks.append(f"the {name} split holds all the training images, so it cannot validate")
        return None
    remarks.append(f"validating on {name} as asked, though it holds all the training images; expect high scores")
    return val


def _without_scored_images(dataset: Dataset, train: Images, val: Images | None, remarks: list[str]) -> Images:
    """Leaves out of training what is in the validation split or in a test split."""
    scored = [] if val is None else [val]
    for name in dataset.names:
        if role_of(name) == "test" and name not in (train.split.name, val and val.split.name):
            try:
                scored.append(Images.of(dataset.read(name), dataset))
            except (OSError, ValueError) as error:
                remarks.append(f"the {name} split cannot be read, so it may share images with training: {error}")
    for other in scored:
        for find, reason in ((shared_with, "are also in"), (augmented_copies, "are Roboflow's copies of photos in")):
            shared = find(train, other)
            if not shared.all():
                template = f"left {{}} {train.split.name} images out of training that {reason} {other.split.name}"
                remarks += counted(template, train.paths(shared))
                train = train.only(~shared)
    return train


def _validates_on_training(record: SplitRecord) -> bool:
    return record.validation.items() <= record.training.items()


def _without_trained_images(images: Images, record: SplitRecord, trust_paths: bool, remarks: list[str]) -> Images:
    trained = record.sides(images.identities, trust_paths) == Side.TRAINING
    if trained.all():
        raise ValueError(f"the model was trained on every image of the {images.split.name} split; name another split")
    remarks += counted(f"left {{}} {images.split.name} images unscored that were trained on", images.paths(trained))
    return images.only(~trained)


def _without_learnt_images(
    val: Images, inherited: SplitRecord, trust_paths: bool, remarks: list[str]
) -> tuple[Images, dict[str, str]]:
    """Leaves out what the starting weights were trained on, if any image remains. It returns those for the record."""
    learnt = inherited.sides(val.identities, trust_paths) == Side.TRAINING
    if learnt.all():
        remarks.append(f"the starting weights were trained on all {val.split.name} images, so expect high scores")
        return val, {}
    return _without_trained_images(val, inherited, trust_paths, remarks), dict(val.only(learnt).identities)


def _trained_before(resumed: SplitRecord | None, val: Images) -> dict[str, str]:
    """What the run has trained on stays in its record, unless another image now validates under that path."""
    if resumed is None:
        return {}
    validating = {image.path for image in val.identities}
    return {path: fingerprint for path, fingerprint in resumed.training.items() if path not in validating}


def _unseen_images(
    dataset: Dataset, images: Images, record: SplitRecord, was_named: bool, remarks: list[str]
) -> Images:
    name = images.split.name
    is_same_folder = record.is_of(dataset.root)
    sides = record.sides(images.identities, trust_paths=is_same_folder)
    trained = np.count_nonzero(sides == Side.TRAINING)
    is_training_split = name == record.train_split or role_of(name) in ("train", "trainval")
    if (was_named and is_training_split) or (name == record.val_split and _validates_on_training(record)):
        if trained:
            remarks.append(f"{trained} of the {len(sides)} {name} images were trained on, so expect high scores")
        return images
    held = sides == Side.VALIDATION
    is_new = sides == Side.UNUSED
    # Other data may have a split of the same name, and a few of the same images.
    is_same_data = is_same_folder or 2 * trained > len(set(record.training.values()))
    was_drawn_from = (is_same_data and name == record.train_split) or not is_new.any()
    if record.val_split == HELD_OUT and held.any() and was_drawn_from:
        remarks.append(f"scoring the {held.sum()} of the {len(sides)} {name} images that the run held out")
        return images.only(held, HELD_OUT)
    namesakes = (path for path in images.paths(is_new) if path in record.training)
    remarks += counted("scoring {} images that have the paths of training images, but other contents", namesakes)
    return _without_trained_images(images, record, is_same_folder, remarks)


def _require_objects(train: Split, remarks: list[str]) -> None:
    rows = train.all_objects()
    crowds = len(rows) - len(train.trained_rows(rows))
    if len(rows) == 0:
        cause = f" ({'; '.join(train.remarks)})" if train.remarks else ""
        raise ValueError(f"the {train.name} images have no objects to train on{cause}")
    if crowds == len(rows):
        raise ValueError(
            f"all {crowds} objects of {train.name} are marked as crowds, which are never trained on. CVAT marks "
            "brush masks so; set their iscrowd to 0. remove_difficult marks VOC's difficult objects so"
        )
    if crowds:
        remarks.append(f"left {crowds} of the {len(rows)} {train.name} objects out of training, as crowds")

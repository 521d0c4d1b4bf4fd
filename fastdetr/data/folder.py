"""A dataset on disk: its format, its splits, and a check of its files."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from fastdetr.data import coco, voc, yolo
from fastdetr.data.images import image_size
from fastdetr.data.layout import Splits, Wanted, role_of, visible
from fastdetr.data.split import Split, some_names
from fastdetr.runtime.log import logger, progress

HELD_OUT_SHARE = 0.1
_CHECKS_PER_TASK = 256


class DataFolder:
    """`root` may also be one COCO JSON file or a data.yaml. `images_root` is for COCO images kept elsewhere."""

    def __init__(self, root: str | os.PathLike[str], wanted: Wanted, images_root: Path | None = None) -> None:
        self.root = Path(root)
        if not self.root.exists():
            raise FileNotFoundError(f"the data folder {root} does not exist")
        self.splits = self._find(wanted, images_root)
        if not self.splits:
            raise ValueError(f"{root} holds no COCO JSON, Pascal VOC XML or YOLO data.yaml")

    def _find(self, wanted: Wanted, images_root: Path | None) -> Splits:
        if self.root.is_file():
            return (
                coco.find(self.root, wanted, images_root)
                if self.root.suffix == ".json"
                else yolo.find(self.root, wanted)
            )
        found = coco.find(self.root, wanted, images_root) or yolo.find(self.root, wanted) or voc.find(self.root, wanted)
        others = visible(list(self.root.glob("*.json")))
        return found or (coco.find(others[0], wanted, images_root) if len(others) == 1 else {})

    def name_of(self, *wishes: str) -> str | None:
        """The split for the first wish that has one, by its own name or by its role: train, val or test."""
        for wish in wishes:
            is_role = not wish[-1:].isdigit() and role_of(wish)
            names = (
                [wish]
                if wish in self.splits
                else [name for name in self.splits if is_role and role_of(name) == is_role]
            )
            if len(names) > 1:
                raise ValueError(f"{self.root} has several {wish} splits ({', '.join(names)}); name the one to use")
            if names:
                return names[0]
        return None

    def read(self, wish: str | None, *defaults: str) -> Split:
        """With no wish and none of the defaults present, a dataset's only split will do."""
        only = list(self.splits) if len(self.splits) == 1 else []
        name = self.name_of(wish) if wish else self.name_of(*defaults, *only)
        if name is None:
            raise ValueError(f"{self.root} has no {wish or defaults[0]} split; it has {', '.join(self.splits)}")
        split = self.splits[name]()
        if len(split) == 0:
            raise ValueError(f"the {name} split of {self.root} has no images")
        return split


def hold_out(split: Split, seed: int) -> tuple[Split, Split]:
    if len(split) < 2:
        raise ValueError("there is no validation split, and one image is too few to hold any out")
    order = np.random.default_rng(seed).permutation(len(split))
    held = max(1, round(HELD_OUT_SHARE * len(split)))
    logger.warning(
        f"there is no validation split, so {held} of the {len(split)} {split.name} images are held out (seed {seed})"
    )
    return split.subset(np.sort(order[held:]), split.name), split.subset(np.sort(order[:held]), "held out")


def check(split: Split) -> None:
    """Reads every image's header, and reports the split's counts and problems."""

    def faults_in(first: int) -> list[Exception]:
        faults: list[Exception] = []
        for index in range(first, min(first + _CHECKS_PER_TASK, len(split))):
            record = split.record(index)
            try:
                for path in filter(None, (record.path, record.segments_path)):
                    image_size(Path(path), record.size)
            except (OSError, ValueError) as error:
                faults.append(error)
        return faults

    starts = range(0, len(split), _CHECKS_PER_TASK)
    with ThreadPoolExecutor() as pool:
        faults = [
            fault
            for part in progress(pool.map(faults_in, starts), f"check {split.name}", len(starts), delay=2)
            for fault in part
        ]
    if faults:
        raise type(faults[0])(some_names(map(str, faults), most=3))
    report(split)


def report(split: Split) -> None:
    counts = split.object_counts()
    per_class = np.bincount(split.labels[split.all_objects()], minlength=len(split.classes.names))
    classes = some_names(
        (f"{split.classes.names[label]} {per_class[label]}" for label in np.argsort(-per_class, kind="stable")), 8
    )
    empty = np.count_nonzero(counts == 0)
    logger.info(
        f"{split.name}: {len(split)} images ({empty} empty), "
        f"{counts.sum()} objects (up to {counts.max()} an image): {classes}"
    )
    if split.problems:
        logger.warning(f"{split.name}: {'; '.join(split.problems)}")

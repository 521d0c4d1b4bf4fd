"""A check of the splits' files before they are used, and the one summary of what was read and what was not."""

import os
from collections.abc import Sequence

import numpy as np

from fastdetr.data.folder import Dataset
from fastdetr.data.images import image_size
from fastdetr.data.listing import IMAGE_SUFFIXES, UNREADABLE_SUFFIXES, files_under, for_each_file, with_suffix
from fastdetr.data.own_dataset import OwnDataset
from fastdetr.data.split import Split
from fastdetr.data.summary import counted, some_names
from fastdetr.runtime.log import logger


def check(split: Split) -> None:
    """Reads every image's header, and raises an error that names those that are missing or of the wrong size."""
    if isinstance(split, OwnDataset):
        return

    def fault_of(index: int) -> Exception | None:
        record = split.record(index)
        try:
            for path in filter(None, (record.path, record.segments_path)):
                image_size(path, record.size)
        except (OSError, ValueError) as error:
            return error
        return None

    faults = [fault for fault in for_each_file(fault_of, len(split), f"check {split.name}") if fault]
    if faults:
        raise type(faults[0])(some_names(map(str, faults), most=3))


def summarise(dataset: Dataset, splits: Sequence[Split], remarks: Sequence[str] = ()) -> None:
    """Logs a line of counts for each of `splits`, and one warning with all that was dropped or left unread."""
    for split in splits:
        logger.info(_counts(split))
    parts = [f"{name}: {'; '.join(own.remarks)}" for name, own in dataset.read_so_far.items() if own.remarks]
    parts += [*remarks, *dataset.layout.remarks, *_unread_images(dataset)]
    if parts:
        logger.warning("\n".join(parts))


def _counts(split: Split) -> str:
    counts = split.object_counts()
    rows = split.all_objects()
    per_class = np.bincount(split.labels[rows], minlength=len(split.classes.names))
    classes = (f"{split.classes.names[label]} {per_class[label]}" for label in np.argsort(-per_class, kind="stable"))
    return (
        f"{split.name}: {len(split)} images ({np.count_nonzero(counts == 0)} empty), "
        f"{len(rows)} objects (up to {counts.max()} an image): {some_names(classes, 8)}"
    )


def _unread_images(dataset: Dataset) -> list[str]:
    """Counts the pictures in and below the folders of the splits' images that are in no split."""
    on_disk = [split for split in dataset.read_so_far.values() if not isinstance(split, OwnDataset)]
    used = {path for split in on_disk for path in split.paths()}
    folders = {os.path.dirname(path) for path in used}
    tops = [folder for folder in folders if os.path.dirname(folder) not in folders - {folder} and os.path.isdir(folder)]
    others = sorted({path for folder in tops for path in files_under(folder)} - used)
    remarks = counted("left {} images unread whose format is not supported", with_suffix(others, UNREADABLE_SUFFIXES))
    if len(dataset.read_so_far) == len(dataset.names):  # or they may be another split's
        remarks += counted(
            "left {} images unread that no annotation or list names", with_suffix(others, IMAGE_SUFFIXES)
        )
    return remarks

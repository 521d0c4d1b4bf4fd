"""The hold-out of a run that release 0.1 started. That drew it by position in the split, and did not record it."""

import os

import numpy as np

from fastdetr.data.folder import Dataset
from fastdetr.data.layout import role_of
from fastdetr.data.listing import suffix_of
from fastdetr.data.record import HELD_OUT, SplitRecord, real_root
from fastdetr.data.split import Split
from fastdetr.runtime.files import JsonObject

_HELD_OUT_SHARE = 0.1
_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".gif"}


def record_of(settings: JsonObject, dataset: Dataset) -> SplitRecord | None:
    """Draws the hold-out again from the run's settings and its data. A run with a validation split had none."""
    name = _training_name(settings, dataset)
    if name is None or settings["val_split"] is not None or dataset.name_of("val") not in (None, name):
        return None
    split = _as_it_was_read(dataset.read(name), dataset.layout.format)
    identities = split.identities(dataset.root)
    order = np.random.default_rng(settings["seed"]).permutation(len(split))
    held = max(1, round(_HELD_OUT_SHARE * len(split)))
    return SplitRecord(
        data=real_root(dataset.root),
        train_split=name,
        val_split=HELD_OUT,
        validation=dict(identities[index] for index in order[:held]),
        training=dict(identities[index] for index in order[held:]),
    )


def _training_name(settings: JsonObject, dataset: Dataset) -> str | None:
    """It saw a split without a role only where there was no other."""
    if settings["train_split"]:
        return dataset.name_of(settings["train_split"])
    seen = [name for name in dataset.names if role_of(name)] or dataset.names
    return dataset.name_of("train", "trainval") or (seen[0] if len(seen) == 1 else None)


def _as_it_was_read(split: Split, data_format: str) -> Split:
    paths = split.paths()
    if data_format == "voc" and role_of(split.name) is None:  # it went by the files, and not by a list of this name
        return split.subset(np.array(sorted(range(len(paths)), key=lambda index: _folder_and_stem(paths[index]))))
    if data_format != "yolo":
        return split
    # It passed over linked folders and rarer suffixes.
    top = os.path.commonpath([os.path.abspath(os.path.dirname(path)) for path in paths])
    real_top = os.path.realpath(top)

    def was_read(path: str) -> bool:
        folder = os.path.dirname(path)
        is_linked = os.path.relpath(os.path.realpath(folder), real_top) != os.path.relpath(folder, top)
        return suffix_of(path) in _SUFFIXES and not is_linked

    seen = np.array([was_read(path) for path in paths])
    return split.subset(seen) if seen.any() else split


def _folder_and_stem(path: str) -> list[str]:
    return (os.path.splitext(path)[0] + ".xml").split(os.sep)

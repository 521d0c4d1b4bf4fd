"""Which images two splits have in common."""

import filecmp
import os
import re
from dataclasses import dataclass

import numpy as np

from fastdetr.data.folder import Dataset
from fastdetr.data.identity import Identity
from fastdetr.data.layout import role_of, split_word
from fastdetr.data.own_dataset import OwnDataset
from fastdetr.data.split import Split

# Roboflow saves each augmented copy of NAME.jpg as NAME_jpg.rf.HASH.jpg.
_ROBOFLOW_ENDING = re.compile(r"\.rf\.[0-9A-Za-z]+\.\w+$")


@dataclass
class Images:
    """A split with its images' identities."""

    split: Split
    identities: list[Identity]

    @classmethod
    def of(cls, split: Split, dataset: Dataset) -> "Images":
        """Identifies the images of one of a dataset's splits."""
        return cls(split, split.identities(dataset.root))

    def only(self, chosen: np.ndarray, name: str | None = None) -> "Images":
        """Returns those that a boolean mask chooses, under a new name if one is given."""
        return Images(self.split.subset(chosen, name), [self.identities[index] for index in np.flatnonzero(chosen)])

    def paths(self, chosen: np.ndarray) -> list[str]:
        """Returns the paths, within the data folder, of those that a boolean mask chooses."""
        return [self.identities[index].path for index in np.flatnonzero(chosen)]

    def photos(self) -> list[str]:
        """Returns for each image a path that its copies share: augmented ones, and those in other formats."""
        return [_roboflow_original(image.path) or os.path.splitext(image.path)[0] for image in self.identities]


def augmented_copies(train: Images, other: Images) -> np.ndarray:
    """Returns which training images Roboflow made from a photo of the same name as one in `other`, as booleans."""
    originals = {_roboflow_original(os.path.basename(image.path)) for image in other.identities} - {None}
    return np.array([_roboflow_original(os.path.basename(image.path)) in originals for image in train.identities])


def shared_with(train: Images, other: Images) -> np.ndarray:
    """Returns which training images are in `other` too, as booleans: the same file, or a copy of the same name.

    Items of a Python dataset have no files, and are the same if their pixels are.
    """
    fingerprints = {image.fingerprint for image in other.identities} - {""}
    shared = np.array([image.fingerprint in fingerprints for image in train.identities])
    if not shared.any() or isinstance(train.split, OwnDataset) or isinstance(other.split, OwnDataset):
        return shared

    by_file: dict[tuple[int, int], int] = {}
    by_name: dict[tuple[str, str], list[str]] = {}
    for index, (path, image) in enumerate(zip(other.split.paths(), other.identities, strict=True)):
        if image.fingerprint:
            by_file[_file_number(path)] = index
            by_name.setdefault((os.path.basename(path), image.fingerprint), []).append(path)
    for index in np.flatnonzero(shared).tolist():
        path = train.split.record(index).path
        other_index = by_file.get(_file_number(path))
        if other_index is not None:
            _refuse_stand_in(train.split, index, other.split, other_index)
            continue
        namesakes = by_name.get((os.path.basename(path), train.identities[index].fingerprint), ())
        shared[index] = any(filecmp.cmp(path, namesake, shallow=False) for namesake in namesakes)
    return shared


def _roboflow_original(path: str) -> str | None:
    ending = _ROBOFLOW_ENDING.search(path)
    return path[: ending.start()] if ending else None


def _file_number(path: str) -> tuple[int, int]:
    """The same for all links to one file."""
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _refuse_stand_in(train: Split, index: int, other: Split, other_index: int) -> None:
    """With its own folder gone, a split that numbers its frames alike would have found the training images."""
    path = train.record(index).path
    is_in_training_folder = role_of(split_word(os.path.basename(os.path.dirname(path))) or "") == "train"
    has_same_objects = np.array_equal(train.coords[train.objects(index)], other.coords[other.objects(other_index)])
    if path == other.record(other_index).path and is_in_training_folder and not has_same_objects:
        raise FileNotFoundError(
            f"{train.name} and {other.name} give {path} different objects, so the {other.name} image of that name "
            "seems to be missing"
        )

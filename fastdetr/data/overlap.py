"""Which images two splits have in common."""

import os
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from fastdetr.data.folder import Dataset
from fastdetr.data.identity import Identity, whole_fingerprint
from fastdetr.data.layout import role_of, split_word
from fastdetr.data.own_dataset import OwnDataset
from fastdetr.data.split import Split

# Roboflow saves each augmented copy of NAME.jpg as NAME_jpg.rf.HASH.jpg. Later copies of that may add to the name.
_ROBOFLOW_MARK = re.compile(r"\.rf\.[0-9A-Za-z]+.*\.\w+$")
_MOST_COPIES_SHARE = 0.1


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

    def with_fingerprint_in(self, fingerprints: set[str]) -> np.ndarray:
        """Returns which images have one of these fingerprints, as booleans. A missing file has none."""
        return np.array([bool(image.fingerprint) and image.fingerprint in fingerprints for image in self.identities])

    def contents(self, chosen: np.ndarray) -> dict[int, str]:
        """Returns a digest of each image that a boolean mask chooses, by index. Only exact copies share one."""
        indices = np.flatnonzero(chosen).tolist()
        if isinstance(self.split, OwnDataset):
            return {index: self.identities[index].fingerprint for index in indices}
        return {index: whole_fingerprint(self.split.record(index).path) for index in indices}

    def photos(self) -> list[str]:
        """Returns for each image a name that its copies share: exact ones, augmented ones, and other formats."""
        names = [_roboflow_original(image.path) or os.path.splitext(image.path)[0] for image in self.identities]
        counts = Counter(image.fingerprint for image in self.identities)
        contents = self.contents(self.with_fingerprint_in({key for key, count in counts.items() if count > 1}))
        placeholders = _placeholders(contents, len(names))
        first_with: dict[str, str] = {}
        copies = [
            (names[index], first_with.setdefault(digest, names[index]))
            for index, digest in contents.items()
            if digest not in placeholders
        ]
        return _merged(names, copies)


def augmented_copies(train: Images, other: Images) -> np.ndarray:
    """Returns which training images Roboflow made from a photo of the same name as one in `other`, as booleans."""
    originals = {_roboflow_original(image.path) for image in other.identities} - {None}
    return np.array([_roboflow_original(image.path) in originals for image in train.identities])


def shared_with(train: Images, other: Images) -> np.ndarray:
    """Returns which training images are in `other` too, as booleans: the same file, or an exact copy of it.

    Items of a Python dataset have no files, and are the same if their pixels are.
    """
    alike = train.with_fingerprint_in({image.fingerprint for image in other.identities})
    if not alike.any() or isinstance(train.split, OwnDataset) or isinstance(other.split, OwnDataset):
        return alike
    same_files = _same_files(train, other, alike)
    return same_files | _exact_copies(train, other, alike & ~same_files)


def _same_files(train: Images, other: Images, candidates: np.ndarray) -> np.ndarray:
    by_file = {_file_number(path): index for index, path in enumerate(other.split.paths()) if os.path.exists(path)}
    same = np.zeros_like(candidates)
    for index in np.flatnonzero(candidates).tolist():
        other_index = by_file.get(_file_number(train.split.record(index).path))
        if other_index is not None:
            _refuse_stand_in(train.split, index, other.split, other_index)
            same[index] = True
    return same


def _exact_copies(train: Images, other: Images, candidates: np.ndarray) -> np.ndarray:
    ours = train.contents(candidates)
    theirs = other.contents(other.with_fingerprint_in({train.identities[index].fingerprint for index in ours}))
    placeholders = _placeholders(ours, len(train.split))

    def picture(image: Identity, digest: str) -> tuple[str, str]:
        return digest, os.path.basename(image.path) if digest in placeholders else ""

    scored = {picture(other.identities[index], digest) for index, digest in theirs.items()}
    copies = np.zeros_like(candidates)
    for index, digest in ours.items():
        copies[index] = picture(train.identities[index], digest) in scored
    return copies


def _placeholders(contents: dict[int, str], split_size: int) -> set[str]:
    """A picture that fills much of a split, such as a blank frame, is no photo. Only names tell its files apart."""
    most_copies = max(2, _MOST_COPIES_SHARE * split_size)
    counts = Counter(contents.values())
    return {digest for digest, count in counts.items() if count > most_copies or count == split_size}


def _merged(names: list[str], pairs: list[tuple[str, str]]) -> list[str]:
    """Replaces each name by the lowest of those that a chain of `pairs` leads to."""
    lower: dict[str, str] = {}

    def lowest(name: str) -> str:
        while name in lower:
            name = lower[name]
        return name

    for pair in pairs:
        low, high = sorted(map(lowest, pair))
        if low != high:
            lower[high] = low
    return [lowest(name) for name in names]


def _roboflow_original(path: str) -> str | None:
    ending = _ROBOFLOW_MARK.search(os.path.basename(path))
    return os.path.basename(path)[: ending.start()] if ending else None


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

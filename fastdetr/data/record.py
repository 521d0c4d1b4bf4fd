"""A run's record of which images it trained on and which it validated on."""

import dataclasses
import enum
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fastdetr.data.identity import Identity
from fastdetr.runtime.files import JsonObject

HELD_OUT = "held out"
_FORMAT_VERSION = 1


class Side(enum.IntEnum):
    """What a run has used an image for. A new hold-out takes its images in this order."""

    VALIDATION = 0
    UNUSED = 1
    TRAINING = 2


@dataclass
class SplitRecord:
    """`training` and `validation` map each image's path within the data folder to its fingerprint."""

    data: str  # the data folder's real path; empty for a Python dataset
    train_split: str
    val_split: str  # HELD_OUT, if the validation images were taken from the training split
    validation: dict[str, str]
    training: dict[str, str]

    def as_json(self) -> JsonObject:
        """Returns the contents of split.json."""
        return {"format_version": _FORMAT_VERSION, **vars(self)}

    @classmethod
    def from_json(cls, stored: JsonObject) -> Self:
        """Reads what `as_json` gave."""
        if not isinstance(stored, dict) or stored.get("format_version") != _FORMAT_VERSION:
            raise ValueError("the run's record of its split is damaged, or is from a newer fastdetr")
        return cls(**{field.name: stored[field.name] for field in dataclasses.fields(cls)})

    def is_of(self, root: str) -> bool:
        """Whether the record was made in this data folder."""
        return self.data == real_root(root)

    def sides(self, identities: Sequence[Identity], trust_paths: bool) -> np.ndarray:
        """Returns each image's Side.

        An image is recognised by its path and fingerprint together, or else by its fingerprint alone, since it may
        have been moved. With `trust_paths`, its path alone will do too, since it may have been saved again.
        """
        recorded = {Identity(*image): Side.VALIDATION for image in self.validation.items()}
        recorded |= {Identity(*image): Side.TRAINING for image in self.training.items()}
        on_both_sides = set(self.validation.values()) & set(self.training.values())
        by_fingerprint = {
            image.fingerprint: side for image, side in recorded.items() if image.fingerprint not in on_both_sides
        }
        by_path = {image.path: side for image, side in recorded.items()} if trust_paths else {}

        def side_of(image: Identity) -> Side:
            if image in recorded:
                return recorded[image]
            if image.fingerprint in by_fingerprint:
                return by_fingerprint[image.fingerprint]
            return by_path.get(image.path, Side.UNUSED)

        return np.array([side_of(image) for image in identities], np.int8)


def real_root(root: str) -> str:
    """Returns a data folder's path as a record keeps it."""
    return os.path.realpath(root) if root else ""

"""What the readers of all formats share: how splits and folders are named, and what a reader hands back."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from fastdetr.data.split import Split

Role = Literal["train", "trainval", "val", "test"]
UNNAMED_SPLIT = "all"
_ROLES: dict[str, Role] = {
    "train": "train",
    "training": "train",
    "trainval": "trainval",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages"}
# Names that say what kind of file a folder holds, and nothing about which ones.
_GENERIC_FOLDERS = IMAGE_FOLDERS | {"annotations", "annotation", "labels", "xml", "xmls", "data", "", ".", ".."}


@dataclass(frozen=True)
class Wanted:
    """What the model needs from the data."""

    lines: bool = False
    masks: bool = False
    panoptic: bool = False
    remove_difficult: bool = False


Reader = Callable[[Wanted], Split]


@dataclass
class Layout:
    """What one format's reader has found in a folder."""

    format: str
    readers: dict[str, Reader]  # by the split's name in the dataset, such as "val2017"
    remarks: list[str] = field(default_factory=list)  # on files that belong to no split
    sources: dict[str, str] = field(default_factory=dict)  # the file that lists a split, where there is one


def role_of(name: str) -> Role | None:
    """Returns what a split called `name` is for, if the name says so."""
    return _ROLES.get(name.lower().rstrip("0123456789"))


def split_word(text: str) -> str | None:
    """Returns the last word of a name or a path that names a split, such as "val2017".

    A folder with no other word comes first, so `train/test tubes` is part of `train`.
    """
    words = re.findall(r"[A-Za-z]+\d*", text) + re.split(r"[\\/]", text)
    return next((word for word in reversed(words) if role_of(word)), None)


def folded(name: str) -> str:
    """Returns a name as the most lenient file system compares it: without case, and with accents composed."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def distinctive_parts(folder: str) -> tuple[str, ...]:
    """Returns the folded names along a folder's path, without generic ones such as `images`."""
    return tuple(part for part in re.split(r"[\\/]", folded(folder)) if part not in _GENERIC_FOLDERS)

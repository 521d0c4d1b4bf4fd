"""What the readers of all formats share."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fastdetr.data.listing import IMAGE_SUFFIXES, files_under, suffix_of
from fastdetr.data.split import Split

# A split's name in the dataset, such as "val2017", and a function that reads it.
Splits = dict[str, Callable[[], Split]]
_ROLES = {"train": "train", "training": "train", "trainval": "trainval", "test": "test", "testing": "test"}
_ROLES |= dict.fromkeys(("val", "valid", "validation"), "val")


@dataclass(frozen=True)
class Wanted:
    """What the model needs from the data."""

    lines: bool = False
    masks: bool = False
    panoptic: bool = False
    remove_difficult: bool = False


def split_word(text: str) -> str | None:
    """The word in a file's or folder's name that names a split, such as "val2017"."""
    words = re.findall(r"[A-Za-z]+\d*", text)
    return next((word for word in reversed(words) if role_of(word)), None)


def role_of(name: str) -> str | None:
    return _ROLES.get(name.lower().rstrip("0123456789"))


def images_under(folder: Path) -> list[Path]:
    files = files_under(folder) if folder.is_dir() else []
    return [Path(path) for path in files if suffix_of(path) in IMAGE_SUFFIXES]


def visible(paths: list[Path]) -> list[Path]:
    return sorted(
        path for path in paths if not path.name.startswith(".") and not path.parent.name.startswith((".", "__MACOSX"))
    )


def lines_of(path: Path) -> list[tuple[int, str]]:
    """The lines of a text file that are not blank, with their numbers."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    return [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]

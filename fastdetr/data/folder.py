"""A dataset's splits by name, whatever its format. selection.py decides what each is used for."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from fastdetr.data import coco, voc, yolo
from fastdetr.data.finder import ImageFinder
from fastdetr.data.images import AnyPath
from fastdetr.data.layout import Layout, Wanted, distinctive_parts, role_of
from fastdetr.data.listing import IMAGE_SUFFIXES, suffix_of, with_suffix
from fastdetr.data.split import Split


@dataclass
class Dataset:
    """Splits that are read when they are first asked for. `root` is the data folder, if there is one."""

    root: str = ""
    wanted: Wanted = field(default_factory=Wanted)
    layout: Layout = field(default_factory=lambda: Layout("python", {}))
    read_so_far: dict[str, Split] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.root or "the data"

    @property
    def names(self) -> list[str]:
        """The splits' names, as the dataset has them."""
        return list(self.layout.readers)

    def add(self, split: Split) -> None:
        """Adds a split that is already in memory, in place of any of its name."""
        self.layout.readers[split.name] = lambda _: split

    def name_of(self, *wishes: str) -> str | None:
        """Returns the split for the first wish that has one: by its name, or by its role (train, val or test)."""
        for wish in wishes:
            if wish in self.names:
                return wish
            role = None if wish[-1:].isdigit() else role_of(wish)
            names = [name for name in self.names if name.lower() == wish.lower() or (role and role_of(name) == role)]
            if len(names) > 1:
                raise ValueError(f"{self} has several {wish} splits ({', '.join(names)}); name the one to use")
            if names:
                return names[0]
        return None

    def read(self, wish: str | None, *defaults: str) -> Split:
        """Returns the split `wish`. With no wish, it is the first of `defaults` that exists, or the only split."""
        only = self.names if len(self.names) == 1 else []
        name = self.name_of(wish) if wish else self.name_of(*defaults, *only)
        if name is None:
            asked = wish or " or ".join(defaults) or "single"
            raise ValueError(f"{self} has no {asked} split; it has {', '.join(self.names)}")
        if name not in self.read_so_far:
            split = self.layout.readers[name](self.wanted)
            if len(split) == 0:
                raise ValueError(f"the {name} split of {self} has no images")
            self.read_so_far[name] = split
        return self.read_so_far[name]


class DataFolder(Dataset):
    """A dataset on disk: a folder, one COCO JSON file, a data.yaml or an obj.data.

    `images_root` is for COCO images that are kept elsewhere.
    """

    def __init__(self, path: AnyPath, wanted: Wanted, images_root: AnyPath | None = None) -> None:
        path = os.path.normpath(path) if os.pardir not in os.fspath(path) else os.fspath(path)
        if not os.path.exists(path):
            raise FileNotFoundError(f"the data folder {path} does not exist")
        if not os.path.dirname(path) and os.path.isfile(path):
            path = os.path.join(os.curdir, path)
        finder = ImageFinder(path if os.path.isdir(path) else _folder_of_file(path))
        images = finder if images_root in (None, path) else ImageFinder(os.fspath(images_root or ""))
        layout = _preferred(layout for layout in _layouts(path, finder, images) if layout.readers)
        if layout is None:
            raise ValueError(
                f"{path} holds no COCO JSON, no Pascal VOC XML, "
                "and no YOLO labels with a data.yaml, obj.data or classes.txt"
            )
        super().__init__(images.root, wanted, layout)


def _preferred(layouts: Iterator[Layout]) -> Layout | None:
    """The first, unless that is only for scoring, as the COCO file is that comes with Ultralytics' own labels."""
    first = next(layouts, None)
    if first is None or any(role_of(name) not in ("val", "test") for name in first.readers):
        return first
    with suppress(OSError, ValueError):  # a fault in another format does not block this one
        for layout in layouts:
            if any(role_of(name) in ("train", "trainval") for name in layout.readers):
                layout.remarks.append(f"left the {first.format} files unread, since they have no training split")
                return layout
    return first


def _layouts(path: str, finder: ImageFinder, images: ImageFinder) -> Iterator[Layout]:
    """In the order in which they are preferred. labelImg leaves a classes.txt beside VOC files too."""
    if os.path.isfile(path):
        yield coco.one_file(path, images) if suffix_of(path) == ".json" else yolo.one_file(path, finder)
        return
    yield coco.find(finder, images)
    yield yolo.find_yaml(finder)
    yield voc.find(finder)
    yield yolo.find_darknet(finder)


def _folder_of_file(path: str) -> str:
    """A COCO file is often in a folder of its own, beside that of its images."""
    folder = os.path.dirname(path)
    if suffix_of(path) != ".json":
        return folder
    above = os.path.normpath(os.path.join(folder, os.pardir))
    usual = ("images", "data", coco.split_name(os.path.basename(path)))
    is_generic = not distinctive_parts(os.path.basename(os.path.abspath(folder)))
    if not (is_generic or any(os.path.isdir(os.path.join(above, name)) for name in usual)):
        return folder
    return folder if with_suffix(ImageFinder(folder).files, IMAGE_SUFFIXES) else above

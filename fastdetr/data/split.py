"""One split of a dataset, whatever format it came from."""

import copy
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdetr.config import ClassId, Size
from fastdetr.data.images import read_image


class Packed:
    """JSON values in one buffer. Python objects would be copied into every loader worker over an
    epoch, page by page, as their reference counts change."""

    def __init__(self, values: Iterable[Any]) -> None:
        encoded = [json.dumps(value).encode() for value in values]
        self.starts, self.buffer = np.cumsum([0, *map(len, encoded)]), b"".join(encoded)

    def __getitem__(self, index: int) -> Any:
        return json.loads(self.buffer[self.starts[index] : self.starts[index + 1]])


class Classes(NamedTuple):
    ids: list[ClassId]
    names: list[str]
    stuff: list[int] | None = None  # indices; set only for panoptic data


class ImageRecord(NamedTuple):
    path: str
    id: Any
    size: Size
    segments_path: str | None = None  # the PNG of panoptic data


@dataclass
class Objects:
    """What a reader collects, one entry per object."""

    image: list[int] = field(default_factory=list)
    label: list[int] = field(default_factory=list)
    coords: list[Sequence[float]] = field(default_factory=list)  # (x1, y1, x2, y2) in pixels
    crowd: list[bool] = field(default_factory=list)
    area: list[float] = field(default_factory=list)  # NaN for that of the box
    shape: list[Any] = field(default_factory=list)  # polygons, RLE, or an id in the panoptic PNG

    def add(
        self,
        image: int,
        label: int,
        coords: Sequence[float],
        crowd: bool = False,
        area: float = np.nan,
        shape: Any = None,
    ) -> None:
        self.image.append(image)
        self.label.append(label)
        self.coords.append(coords)
        self.crowd.append(crowd)
        self.area.append(area)
        self.shape.append(shape)


class Split:
    """Flat arrays over all objects; `objects(i)` is the range of one image's. Boxes are clipped to
    their image, and empty ones dropped."""

    def __init__(
        self, name: str, classes: Classes, images: Sequence[ImageRecord], objects: Objects, key: str = "boxes"
    ) -> None:
        self.name, self.classes, self.key = name, classes, key
        self._records = Packed((image.path, image.id, image.segments_path) for image in images)
        self._sizes = np.array([image.size for image in images], np.int64).reshape(-1, 2)
        self._chosen = np.arange(len(images))

        owner, given = np.array(objects.image, np.int64), np.array(objects.coords, np.float64).reshape(-1, 4)
        if not np.isfinite(given).all():
            raise ValueError(
                f"an object of {images[owner[~np.isfinite(given).all(1)][0]].path} "
                "has a coordinate that is not a number"
            )
        coords = given.clip(0, np.tile(self._sizes[owner, ::-1], 2)) if key == "boxes" else given
        extent = coords[:, 2:] - coords[:, :2]
        empty = (extent <= 0).any(1) if key == "boxes" else (extent == 0).all(1)
        clipped = (np.abs(coords - given) > 0.01).any(1) & ~empty

        def files(which: Any) -> str:
            return some_names(Path(images[index].path).name for index in np.unique(owner[which]))

        self.problems = [
            f"{what} {np.count_nonzero(which)} {why} ({files(which)})"
            for what, which, why in (("dropped", empty, f"empty {key}"), ("clipped", clipped, "boxes to their image"))
            if which.any()
        ]

        order = np.flatnonzero(~empty)[np.argsort(owner[~empty], kind="stable")]
        self._starts = np.searchsorted(owner[order], np.arange(len(images) + 1))
        self.coords, self.labels = coords[order], np.array(objects.label, np.int64)[order]
        self.crowd = np.array(objects.crowd, bool)[order]
        areas = np.array(objects.area, np.float64)
        self.areas = np.where(np.isnan(areas), extent.prod(1), areas)[order]
        self.shapes = Packed(objects.shape[index] for index in order) if any(objects.shape) else None

    def __len__(self) -> int:
        return len(self._chosen)

    def subset(self, indices: Any, name: str) -> "Split":
        part = copy.copy(self)
        part.name, part._chosen = name, self._chosen[indices]
        return part

    def record(self, index: int) -> ImageRecord:
        path, image_id, segments_path = self._records[self._chosen[index]]
        return ImageRecord(path, image_id, self.size(index), segments_path)

    def size(self, index: int) -> Size:
        height, width = self._sizes[self._chosen[index]].tolist()
        return height, width

    def image(self, index: int) -> Tensor:
        return read_image(Path(self.record(index).path), self.size(index))

    def objects(self, index: int) -> np.ndarray:
        return np.arange(*self._starts[self._chosen[index] : self._chosen[index] + 2])

    def object_counts(self) -> np.ndarray:
        return np.diff(self._starts)[self._chosen]

    def all_objects(self) -> np.ndarray:
        counts = self.object_counts()
        return np.repeat(self._starts[self._chosen] - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())

    def sample(self, index: int, masks: bool) -> tuple[Tensor, dict[str, Tensor]]:
        """For training: crowds are left out, except from panoptic data."""
        rows = self.objects(index)
        rows = rows[~self.crowd[rows]] if self.classes.stuff is None else rows
        target = {"labels": torch.from_numpy(self.labels[rows]), self.key: torch.from_numpy(self.coords[rows]).float()}
        return self.image(index), target | ({"masks": self.masks(index, rows)} if masks else {})

    def masks(self, index: int, rows: np.ndarray) -> Tensor:
        """Boolean [N, H, W]."""
        from fastdetr.data.masks import decode_shapes

        shapes = [self.shapes[row] if self.shapes else None for row in rows]
        return decode_shapes(shapes, self.record(index))


def some_names(names: Iterable[str], most: int = 5) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")

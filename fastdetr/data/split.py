"""One split of a dataset, whatever format it came from."""

import copy
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fastdetr.config import ClassId, Size
from fastdetr.data.identity import Identity, file_identities
from fastdetr.data.images import read_image
from fastdetr.data.masks import Shape, decode_shapes
from fastdetr.data.summary import counted

# A box in fractions of its image ends within this, even if its centre was written as its corner.
_LARGEST_FRACTION = 1.5


class Packed:
    """JSON values in one buffer.

    Python objects would be copied into every loader worker over an epoch, as their reference counts change.
    """

    def __init__(self, values: Iterable[object]) -> None:
        encoded = [json.dumps(value).encode() for value in values]
        self.starts = np.cumsum([0, *map(len, encoded)])
        self.buffer = b"".join(encoded)

    def __getitem__(self, index: int) -> Any:
        return json.loads(self.buffer[self.starts[index] : self.starts[index + 1]])


class Classes(NamedTuple):
    """A split's classes. An object's label is an index into these lists."""

    ids: list[ClassId]
    names: list[str]
    stuff: list[int] | None = None  # indices; set only for panoptic data


class ImageRecord(NamedTuple):
    """One image of a split. `id` is the dataset's own."""

    path: str
    id: int | str
    size: Size
    segments_path: str | None = None  # the PNG of panoptic data


@dataclass
class Objects:
    """What a reader collects, one entry per object."""

    image: list[int] = field(default_factory=list)
    label: list[int] = field(default_factory=list)
    coords: list[float] = field(default_factory=list)  # x1, y1, x2, y2 in pixels, so four entries per object
    crowd: list[bool] = field(default_factory=list)
    area: list[float] = field(default_factory=list)  # NaN for that of the box
    shape: list[Shape] = field(default_factory=list)

    def add(
        self,
        image: int,
        label: int,
        coords: Sequence[float],
        *,
        crowd: bool = False,
        area: float = np.nan,
        shape: Shape = None,
    ) -> None:
        """Adds an object of the image at position `image`."""
        self.image.append(image)
        self.label.append(label)
        self.coords.extend(coords)
        self.crowd.append(crowd)
        self.area.append(area)
        self.shape.append(shape)


def around_rotated(corners: Sequence[float], degrees: float) -> tuple[float, ...]:
    """Returns the upright box around a rotated one. CVAT writes the box before its rotation about its centre."""
    x1, y1, x2, y2 = corners
    cosine = abs(math.cos(math.radians(degrees)))
    sine = abs(math.sin(math.radians(degrees)))
    half_width = ((x2 - x1) * cosine + (y2 - y1) * sine) / 2
    half_height = ((x2 - x1) * sine + (y2 - y1) * cosine) / 2
    x, y = (x1 + x2) / 2, (y1 + y2) / 2
    return x - half_width, y - half_height, x + half_width, y + half_height


def is_empty(coords: np.ndarray, key: str) -> np.ndarray:
    """Boolean [N]: which of these boxes [N, 4] have no area or are inverted, or which lines have no length."""
    extent = coords[:, 2:] - coords[:, :2]
    return (extent <= 0).any(1) if key == "boxes" else (extent == 0).all(1)


class Split:
    """Images with their objects. Boxes are clipped to their image, and empty ones are dropped.

    `coords` [N, 4], `labels`, `crowd` and `areas` are flat over all objects, and `objects(i)` gives one image's rows.
    `key` is "boxes" or "lines". `remarks` count what the reader dropped, changed or left unread.
    """

    def __init__(
        self,
        name: str,
        classes: Classes,
        images: Sequence[ImageRecord],
        objects: Objects,
        key: str = "boxes",
        remarks: Sequence[str] = (),
    ) -> None:
        self.name = name
        self.classes = classes
        self.key = key
        self.remarks = list(remarks)
        self._records = Packed((image.path, image.id, image.segments_path) for image in images)
        self._sizes = np.array([image.size for image in images], np.int64).reshape(-1, 2)
        self._chosen = np.arange(len(images))

        owners = np.array(objects.image, np.int64)
        coords, kept = self._cleaned(np.array(objects.coords, np.float64).reshape(-1, 4), owners, images)
        order = np.flatnonzero(kept)[np.argsort(owners[kept], kind="stable")]
        self._starts = np.searchsorted(owners[order], np.arange(len(images) + 1))
        self.coords = coords[order]
        self.labels = np.array(objects.label, np.int64)[order]
        self.crowd = np.array(objects.crowd, bool)[order]
        areas = np.array(objects.area, np.float64)[order]
        self.areas = np.where(np.isnan(areas), (self.coords[:, 2:] - self.coords[:, :2]).prod(1), areas)
        self.shapes = Packed(objects.shape[index] for index in order) if any(objects.shape) else None

    def _cleaned(
        self, given: np.ndarray, owners: np.ndarray, images: Sequence[ImageRecord]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The coordinates clipped to their images, and which objects to keep."""

        def paths(which: np.ndarray) -> list[str]:
            return [images[owner].path for owner in owners[which].tolist()]

        if not np.isfinite(given).all():
            raise ValueError(
                f"an object of {paths(~np.isfinite(given).all(1))[0]} has a coordinate that is not a number"
            )
        coords = given.clip(0, np.tile(self._sizes[owners, ::-1], 2)) if self.key == "boxes" else given
        kept = ~is_empty(coords, self.key)
        clipped = kept & (np.abs(coords - given) > 0.01).any(1)
        tiny = kept & (coords <= _LARGEST_FRACTION).all(1)
        if 2 * tiny.sum() > kept.sum():
            raise ValueError(
                f"the {self.key} of {paths(tiny)[0]} lie within a pixel of its corner, so they seem to be fractions "
                "of the image's size; they must be in pixels"
            )
        self.remarks += counted(f"dropped {{}} empty {self.key}", paths(~kept))
        self.remarks += counted("clipped {} boxes to their image", paths(clipped))
        self.remarks += counted(f"{{}} {self.key} seem to be in fractions, and not in pixels", paths(tiny))
        return coords, kept

    def __len__(self) -> int:
        return len(self._chosen)

    def subset(self, chosen: np.ndarray, name: str | None = None) -> Self:
        """Returns the split with only some of its images, given by their indices or by a boolean mask."""
        part = copy.copy(self)
        part.name = name or self.name
        part._chosen = self._chosen[chosen]
        return part

    def record(self, index: int) -> ImageRecord:
        """Returns an image's path, id and size."""
        path, image_id, segments_path = self._records[self._chosen[index]]
        return ImageRecord(path, image_id, self.size(index), segments_path)

    def paths(self) -> list[str]:
        """Returns every image's path."""
        return [self._records[position][0] for position in self._chosen.tolist()]

    def identities(self, root: str) -> list[Identity]:
        """Returns what each image is recognised by. Paths are taken within the data folder `root`."""
        return file_identities(self.paths(), root)

    def size(self, index: int) -> Size:
        """Returns an image's (height, width)."""
        height, width = self._sizes[self._chosen[index]].tolist()
        return height, width

    def image(self, index: int) -> Tensor:
        """Returns an image as uint8 [3, H, W]."""
        return read_image(self.record(index).path, self.size(index))

    def objects(self, index: int) -> np.ndarray:
        """Returns the rows of one image's objects."""
        position = self._chosen[index]
        return np.arange(self._starts[position], self._starts[position + 1])

    def object_counts(self) -> np.ndarray:
        """Returns how many objects each image has."""
        return np.diff(self._starts)[self._chosen]

    def all_objects(self) -> np.ndarray:
        """Returns the rows of all images' objects, image by image."""
        counts = self.object_counts()
        objects_before = np.cumsum(counts) - counts
        return np.repeat(self._starts[self._chosen] - objects_before, counts) + np.arange(counts.sum())

    def trained_rows(self, rows: np.ndarray) -> np.ndarray:
        """Returns those of the rows that training uses. Crowds are left out, except from panoptic data."""
        return rows[~self.crowd[rows]] if self.classes.stuff is None else rows

    def sample(self, index: int, masks: bool) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns an image and its training target: `labels` [N], pixel `boxes` or `lines` [N, 4], and `masks`."""
        rows = self.trained_rows(self.objects(index))
        target = {"labels": torch.from_numpy(self.labels[rows]), self.key: torch.from_numpy(self.coords[rows]).float()}
        if masks:
            target["masks"] = self.masks(index, rows)
        return self.image(index), target

    def masks(self, index: int, rows: np.ndarray) -> Tensor:
        """Returns boolean [N, H, W] for some of one image's rows."""
        record = self.record(index)
        shapes = [self.shapes[row] if self.shapes else None for row in rows]
        return decode_shapes(shapes, path=record.path, size=record.size, segments_path=record.segments_path)

"""A user's own Dataset as a Split."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.ops import box_convert

from fastdetr.config import ClassId
from fastdetr.data.identity import Identity, fingerprint_of
from fastdetr.data.images import ImageInMemory, as_pixels
from fastdetr.data.split import Classes, ImageRecord, Objects, Packed, Split, is_empty
from fastdetr.runtime.log import progress


class UserDataset(Protocol):
    """Items are (image, target). Class names come from a `classes` attribute, if there is one.

    The target has `labels` counted from 0, pixel `boxes` (x1, y1, x2, y2) or `lines`, and optionally `masks`.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> tuple[ImageInMemory, Mapping[str, Any]]: ...


class OwnDataset(Split):
    """A Split whose images come from a UserDataset. That is read once here, for its sizes and ground truth."""

    def __init__(self, dataset: UserDataset, name: str, key: str, class_names: list[str] | None = None) -> None:
        self.dataset = dataset
        self.key = key
        images = []
        fingerprints = []
        objects = Objects()
        for index in progress(range(len(dataset)), f"read {name}", len(dataset), delay=2):
            image, target = self._item(index)
            images.append(ImageRecord(f"{name} item {index}", index, (image.shape[1], image.shape[2])))
            fingerprints.append(fingerprint_of(image.permute(1, 2, 0).numpy().tobytes()))
            for position, label in enumerate(target["labels"].tolist()):
                # An object's "shape" is its place among its image's masks, counted from 1.
                objects.add(index, label, target[key][position].tolist(), shape=position + 1)
        if not images:
            raise ValueError(f"the {name} dataset is empty")

        numbers = [str(label) for label in range(max(objects.label, default=0) + 1)]
        names = list(getattr(dataset, "classes", None) or class_names or numbers)
        for index, label in zip(objects.image, objects.label, strict=True):
            if not 0 <= label < len(names):
                raise ValueError(f"{name} item {index} has label {label}, outside 0..{len(names) - 1}")
        ids: list[ClassId] = list(range(len(names)))
        self._fingerprints = Packed(fingerprints)
        super().__init__(name, Classes(ids, names), images, objects, key)

    def identities(self, root: str) -> list[Identity]:
        """An item's path is its position in the dataset, and its fingerprint is that of its pixels."""
        pairs = zip(self.paths(), self._chosen.tolist(), strict=True)
        return [Identity(path, self._fingerprints[position]) for path, position in pairs]

    def image(self, index: int) -> Tensor:
        """Returns an image as uint8 [3, H, W]."""
        return self._item(self._chosen[index])[0]

    def sample(self, index: int, masks: bool) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the item as the dataset gives it now, without its empty objects."""
        image, target = self._item(self._chosen[index], needs_masks=masks)
        kept = torch.from_numpy(~is_empty(target[self.key].numpy(), self.key))
        return image, {name: values[kept] for name, values in target.items()}

    def masks(self, index: int, rows: np.ndarray) -> Tensor:
        """Returns boolean [N, H, W] for some of one image's rows."""
        _, target = self._item(self._chosen[index], needs_masks=True)
        return target["masks"][[self.shapes[row] - 1 for row in rows] if self.shapes else []]

    def _item(self, position: int, needs_masks: bool = False) -> tuple[Tensor, dict[str, Tensor]]:
        image, given = self.dataset[int(position)]
        if not hasattr(given, "keys") or "labels" not in given or self.key not in given:
            raise ValueError(f"item {position} must be (image, a dict with 'labels' and {self.key!r})")
        labels = _plain(given["labels"]).long().reshape(-1)
        coords = _plain(given[self.key]).float().reshape(-1, 4)
        if isinstance(given[self.key], tv_tensors.BoundingBoxes):
            coords = box_convert(coords, given[self.key].format.value.lower(), "xyxy")
        if len(labels) != len(coords):
            raise ValueError(f"item {position} has {len(labels)} labels for {len(coords)} {self.key}")
        target = {"labels": labels, self.key: coords}
        if needs_masks:
            if "masks" not in given:
                raise ValueError(f"{self.name} item {position} has no masks")
            target["masks"] = _plain(given["masks"]).bool()
        return as_pixels(image), target


def _plain(values: object) -> Tensor:
    return torch.as_tensor(values).as_subclass(Tensor).detach().cpu()

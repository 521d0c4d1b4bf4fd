"""A user's own Dataset as a Split."""

from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_convert

from fastdetr.config import ClassId
from fastdetr.data.images import as_pixels
from fastdetr.data.split import Classes, ImageRecord, Objects, Split
from fastdetr.runtime.log import progress


class OwnDataset(Split):
    """Items are (image, target): a PIL image or uint8 pixels, and a dict with `labels` counted from 0,
    pixel `boxes` (x1, y1, x2, y2) or `lines`, and optionally `masks`. It is read once, for its sizes
    and ground truth. Class names come from its `classes`, if it has them."""

    def __init__(self, dataset: Any, name: str, key: str, class_names: list[str] | None = None) -> None:
        self.dataset, self.key = dataset, key
        images, objects = [], Objects()
        for index in progress(range(len(dataset)), f"read {name}", len(dataset), delay=2):
            image, target = self._item(index)
            images.append(ImageRecord(f"{name} item {index}", index, (image.shape[1], image.shape[2])))
            for label, coords in zip(target["labels"].tolist(), target[key].tolist(), strict=True):
                objects.add(index, label, coords)
        if not images:
            raise ValueError(f"the {name} dataset is empty")
        names = list(
            getattr(dataset, "classes", None) or class_names or map(str, range(max(objects.label, default=0) + 1))
        )
        for index, label in zip(objects.image, objects.label, strict=True):
            if not 0 <= label < len(names):
                raise ValueError(f"{name} item {index} has label {label}, outside 0..{len(names) - 1}")
        objects.shape = [position + 1 for position in range(len(objects.image))]
        self._first_object = torch.tensor(
            [0, *torch.tensor(objects.image, dtype=torch.int64).bincount(minlength=len(images))]
        ).cumsum(0)
        ids: list[ClassId] = list(range(len(names)))
        super().__init__(name, Classes(ids, names), images, objects, key)

    def _item(self, position: int) -> tuple[Tensor, dict[str, Tensor]]:
        image, target = self.dataset[position]
        if not hasattr(target, "keys") or "labels" not in target or self.key not in target:
            raise ValueError(f"item {position} must be (image, a dict with 'labels' and {self.key!r})")
        coords = torch.as_tensor(target[self.key]).as_subclass(Tensor).float().reshape(-1, 4)
        if hasattr(target[self.key], "format"):  # torchvision's BoundingBoxes
            coords = box_convert(coords, target[self.key].format.value.lower(), "xyxy")
        result = {"labels": torch.as_tensor(target["labels"]).long().reshape(-1), self.key: coords}
        if len(result["labels"]) != len(coords):
            raise ValueError(f"item {position} has {len(result['labels'])} labels for {len(coords)} {self.key}")
        if "masks" in target:
            result["masks"] = torch.as_tensor(target["masks"]).as_subclass(Tensor).bool()
        return as_pixels(image), result

    def image(self, index: int) -> Tensor:
        return self._item(self.record(index).id)[0]

    def sample(self, index: int, masks: bool) -> tuple[Tensor, dict[str, Tensor]]:
        image, target = self._item(self.record(index).id)
        if masks and "masks" not in target:
            raise ValueError(f"{self.record(index).path} has no masks")
        return image, {name: values for name, values in target.items() if masks or name != "masks"}

    def masks(self, index: int, rows: Any) -> Tensor:
        """Each object's "shape" is its position among all the dataset's objects, counted from 1."""
        positions = torch.tensor([self.shapes[row] for row in rows] if self.shapes else [], dtype=torch.int64)
        return self.sample(index, masks=True)[1]["masks"][positions - 1 - self._first_object[self.record(index).id]]

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from PIL import Image
from torch import Tensor

from fastdetr.data.images import Size, as_pixels, image_size, read_image, upright_size


class ImageSource(Protocol):
    def __len__(self) -> int: ...
    def size(self, index: int) -> Size: ...
    def image(self, index: int) -> Tensor: ...


class Inputs:
    """Paths, PIL images, tensors and arrays; one of them, or many."""

    def __init__(self, images: Any) -> None:
        is_one = isinstance(images, str | os.PathLike | Image.Image) or getattr(images, "ndim", 4) < 4
        self.items: Sequence[Any] = [images] if is_one else list(images)

    def __len__(self) -> int:
        return len(self.items)

    def size(self, index: int) -> Size:
        item = self.items[index]
        if isinstance(item, str | os.PathLike):
            return image_size(Path(item))
        if isinstance(item, Image.Image):
            return upright_size(item)
        _, height, width = as_pixels(item).shape
        return height, width

    def image(self, index: int) -> Tensor:
        item = self.items[index]
        return read_image(Path(item)) if isinstance(item, str | os.PathLike) else as_pixels(item)

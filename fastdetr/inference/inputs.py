"""The images that a Predictor is given."""

import os
from collections.abc import Iterable
from typing import Protocol, cast

from PIL import Image
from torch import Tensor

from fastdetr.config import Size
from fastdetr.data.images import AnyPath, ImageInMemory, as_pixels, image_size, read_image, upright_size

OneImage = AnyPath | ImageInMemory


class ImageSource(Protocol):
    """Numbered images, whose sizes are known without decoding them."""

    def __len__(self) -> int: ...

    def size(self, index: int) -> Size:
        """Returns an image's (height, width)."""

    def image(self, index: int) -> Tensor:
        """Returns an image as uint8 [3, H, W]."""


class Inputs:
    """An ImageSource of paths, PIL images, tensors and arrays: one of them, or many."""

    def __init__(self, images: OneImage | Iterable[OneImage]) -> None:
        is_one = isinstance(images, str | os.PathLike | Image.Image) or getattr(images, "ndim", 4) < 4
        self.items = list(cast(Iterable[OneImage], [images] if is_one else images))

    def __len__(self) -> int:
        return len(self.items)

    def size(self, index: int) -> Size:
        """Returns an image's (height, width)."""
        item = self.items[index]
        if isinstance(item, str | os.PathLike):
            return image_size(item)
        if isinstance(item, Image.Image):
            return upright_size(item)
        _, height, width = as_pixels(item).shape
        return height, width

    def image(self, index: int) -> Tensor:
        """Returns an image as uint8 [3, H, W]."""
        item = self.items[index]
        if isinstance(item, str | os.PathLike):
            return read_image(item)
        return as_pixels(item)

"""Image files to uint8 RGB tensors, the way up that their annotations expect."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".gif"}
Size = tuple[int, int]  # height, width


def is_image(path: Path) -> bool:
    # A leading dot marks macOS's resource forks, among other things.
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


def images_under(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if is_image(path))
    return sorted(path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except FileNotFoundError:
        raise FileNotFoundError(f"image {path} is missing") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"image {path} cannot be read: {error}") from None


def upright_size(image: Image.Image) -> Size:
    # Pillow turns TIFFs itself. It would decode a whole PNG to look for EXIF that follows the pixels.
    exif = Image.Image.getexif(image) if image.format != "TIFF" else {}
    sideways = exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.width, image.height) if sideways else (image.height, image.width)


def _needs_turning(image: Image.Image, annotated: Size | None, path: Path) -> bool:
    """Some labelling tools ignore EXIF rotation. The annotated size tells whether this one did."""
    if annotated is None or annotated == upright_size(image):
        return True
    if annotated != (image.height, image.width):
        raise ValueError(
            f"image {path} is {image.width}x{image.height}, but is annotated as {annotated[1]}x{annotated[0]}"
        )
    return False


def image_size(path: Path, annotated: Size | None = None) -> Size:
    """From the header alone."""
    with _opened(path) as image:
        return upright_size(image) if _needs_turning(image, annotated, path) else (image.height, image.width)


def read_image(path: Path, annotated: Size | None = None) -> Tensor:
    with _opened(path) as image:
        if _needs_turning(image, annotated, path):
            ImageOps.exif_transpose(image, in_place=True)
        return _pixels(image)


def _pixels(image: Image.Image) -> Tensor:
    """[3, H, W] in channels-last memory, which is what the fast resize takes."""
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        raise OSError("its pixels are floating-point, with no known range; save it with 8 or 16 bits")
    return torch.from_numpy(np.array(image if image.mode == "RGB" else image.convert("RGB"))).permute(2, 0, 1)


def as_pixels(image: object) -> Tensor:
    """From a PIL image, a uint8 tensor [C, H, W], or a uint8 array [H, W] or [H, W, C] in RGB order."""
    if isinstance(image, Image.Image):
        return _pixels(ImageOps.exif_transpose(image))
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim in (2, 3):
        image = torch.from_numpy(np.array(np.atleast_3d(image))).permute(2, 0, 1)
    if (
        not isinstance(image, Tensor)
        or image.dtype != torch.uint8
        or image.dim() != 3
        or len(image) not in (1, 3, 4)
        or not image.numel()
    ):
        given = f"{type(image).__name__} {getattr(image, 'dtype', '')} {tuple(getattr(image, 'shape', ()))}"
        raise ValueError(
            f"an image must be a path, a PIL image, a uint8 tensor [3, H, W] or a uint8 array [H, W, 3], got {given}"
        )
    return image.as_subclass(Tensor)[:3].expand(3, -1, -1).cpu()

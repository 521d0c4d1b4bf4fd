"""Image files to uint8 RGB tensors, the way up that their annotations expect."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile
from torch import Tensor

from fastdetr.config import Size
from fastdetr.runtime.log import warn_once

AnyPath = str | os.PathLike[str]
ImageInMemory = Image.Image | Tensor | np.ndarray
MOST_PIXELS = 500_000_000
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)
# ImageOps.exif_transpose also writes the EXIF anew, which fails on the malformed tags that some cameras write.
_TURNS: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SENSOR_DEPTHS = (8, 10, 12, 14, 16, 32)
# Pillow's names for the byte orders of 16-bit colour, each with its opposite.
_OTHER_BYTE_ORDER = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if sys.byteorder == "little" else ";16L"}


class _OwnPixelLimit:
    """Pillow's limit, which today's phone cameras pass, is one global. It is lifted only while a file is open here."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readers = 0
        self._pillows_limit: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            if self._readers == 0:
                self._pillows_limit = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = None
            self._readers += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._readers -= 1
            if self._readers == 0:
                Image.MAX_IMAGE_PIXELS = self._pillows_limit


_own_pixel_limit = _OwnPixelLimit()


def image_size(path: AnyPath, annotated: Size | None = None) -> Size:
    """Returns the size that `read_image` would give, from the file's header alone."""
    with _opened(path) as image:
        if _needs_turning(image, annotated):
            return upright_size(image)
        return image.height, image.width


def read_image(path: AnyPath, annotated: Size | None = None) -> Tensor:
    """Returns a file's pixels as uint8 [3, H, W].

    EXIF rotation is applied, unless the `annotated` size shows that the labelling tool ignored it. A file that is
    missing, damaged or of another size raises FileNotFoundError or ValueError, with its name.
    """
    with _opened(path) as image:
        turns = _needs_turning(image, annotated)
        has_deep_colour = image.mode in ("RGB", "RGBA") and _decoder_mode(image).endswith(tuple(_OTHER_BYTE_ORDER))
        orientation = _orientation(image) if turns else None
        return _pixels(_turned(_with_low_bytes(image, path) if has_deep_colour else image, orientation))


def as_pixels(image: object) -> Tensor:
    """Returns uint8 [3, H, W] for a PIL image, a uint8 tensor [C, H, W], or a uint8 RGB array [H, W] or [H, W, C]."""
    if isinstance(image, Image.Image):
        with _own_pixel_limit:
            return _pixels(_turned(image, _orientation(image)))
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim in (2, 3):
        image = torch.from_numpy(np.array(np.atleast_3d(image))).permute(2, 0, 1)
    if not (isinstance(image, Tensor) and _holds_pixels(image)):
        given = f"{type(image).__name__} {getattr(image, 'dtype', '')} {tuple(getattr(image, 'shape', ()))}"
        raise ValueError(
            f"an image must be a path, a PIL image, a uint8 tensor [3, H, W] or a uint8 array [H, W, 3], got {given}"
        )
    pixels = image.as_subclass(Tensor).cpu()
    if len(pixels) == 4:
        return _pixels(Image.fromarray(pixels.permute(1, 2, 0).numpy()))
    return pixels.expand(3, -1, -1)


def upright_size(image: Image.Image) -> Size:
    """Returns an image's size after its EXIF rotation, without decoding it."""
    if _orientation(image) in _SIDEWAYS_ORIENTATIONS:
        return image.width, image.height
    return image.height, image.width


def _orientation(image: Image.Image) -> object:
    # Pillow turns TIFFs itself. It would decode a whole PNG to look for EXIF that follows the pixels.
    return None if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation)


def _turned(image: Image.Image, orientation: object) -> Image.Image:
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def _holds_pixels(tensor: Tensor) -> bool:
    return tensor.dtype == torch.uint8 and tensor.dim() == 3 and len(tensor) in (1, 3, 4) and tensor.numel() > 0


class _OtherSizeError(Exception):
    pass


@contextmanager
def _opened(path: AnyPath) -> Iterator[ImageFile.ImageFile]:
    try:
        with _own_pixel_limit, Image.open(path) as image:
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(f"it is {image.width}x{image.height}, over the limit of {MOST_PIXELS:,} pixels")
            yield image
    except FileNotFoundError:
        raise FileNotFoundError(f"image {path} is missing") from None
    except _OtherSizeError as error:
        raise ValueError(f"image {path} {error}") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, TypeError) as error:  # as the decoders raise
        raise ValueError(f"image {path} cannot be read: {error}") from None


def _needs_turning(image: Image.Image, annotated: Size | None) -> bool:
    if annotated is None or annotated == upright_size(image):
        return True
    if annotated != (image.height, image.width):
        raise _OtherSizeError(f"is {image.width}x{image.height}, but is annotated as {annotated[1]}x{annotated[0]}")
    return False


def _pixels(image: Image.Image) -> Tensor:
    """[3, H, W] in channels-last memory, which is what the fast resize takes."""
    if image.mode == "F":
        raise ValueError("its pixels are floating-point, with no known range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip
        image = Image.fromarray(_as_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def _as_eight_bits(values: np.ndarray) -> np.ndarray:
    """Sensors store 10, 12 or 14 bits in 16 without saying so. The brightest value tells which."""
    if values.min() < 0:
        raise ValueError("it has negative pixel values, with no known range; save it with 8 or 16 unsigned bits")
    depth = next(depth for depth in _SENSOR_DEPTHS if int(values.max()) < 2**depth)
    if depth != 16:
        warn_once(f"some 16-bit images use {depth} bits, and are scaled so that {2**depth - 1} is white")
    return (values >> (depth - 8)).astype(np.uint8)


def _decoder_mode(image: ImageFile.ImageFile) -> str:
    """Pillow's name for the layout of the pixels in the file."""
    arguments = image.tile[0].args if image.tile else None
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _with_low_bytes(high_bytes: Image.Image, path: AnyPath) -> Image.Image:
    """Of 16-bit colour Pillow keeps only the high bytes. Decoding in the other byte order gives the low ones."""
    with Image.open(path) as low_bytes:
        mode = _decoder_mode(low_bytes)
        swapped = mode[:-4] + _OTHER_BYTE_ORDER[mode[-4:]]
        low_bytes.tile = [
            tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
            for tile in low_bytes.tile
        ]
        pixels = np.array(high_bytes)
        colours = 256 * pixels[..., :3].astype(np.uint16) + np.asarray(low_bytes)[..., :3]
    pixels[..., :3] = _as_eight_bits(colours)
    return Image.fromarray(pixels)

"""COCO's polygons, run-length encodings and panoptic PNGs, to and from boolean tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from hotcoco import mask as coco_mask
from torch import Tensor

from fastdetr.config import Size
from fastdetr.data.images import read_image

RunLengths = dict[str, Any]  # `size` and `counts`
# Polygons as [x, y, x, y, ...], a run-length encoding, or a segment's id in a panoptic PNG.
Shape = list[list[float]] | RunLengths | int | None


def decode_shapes(shapes: Sequence[Shape], *, path: str, size: Size, segments_path: str | None = None) -> Tensor:
    """Returns boolean [N, H, W] for the shapes of the image at `path`. Panoptic ids need its `segments_path`."""
    if segments_path is not None:
        red, green, blue = read_image(segments_path, size).int()
        ids = red + 256 * green + 65536 * blue
        return ids == torch.tensor(shapes, dtype=torch.int32).view(-1, 1, 1)
    masks = np.zeros((len(shapes), *size), bool)
    for mask, shape in zip(masks, shapes, strict=True):
        if not shape or isinstance(shape, int):
            raise ValueError(f"an object of {path} has no segmentation, which masks need")
        if isinstance(shape, dict):
            if tuple(shape["size"]) != size:
                raise ValueError(f"a mask of {path} has size {shape['size']}, not the image's {list(size)}")
            encoded: Any = shape if isinstance(shape["counts"], str) else coco_mask.frPyObjects(shape, *size)
            mask[:] = coco_mask.decode(encoded).reshape(size)
        elif polygons := [polygon for polygon in shape if len(polygon) >= 6]:
            mask[:] = coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(polygons, *size)))
    return torch.from_numpy(masks)


def encode_masks(masks: Tensor) -> list[RunLengths]:
    """Returns run-length encodings that JSON can hold, for boolean masks [N, H, W]."""
    encoded: list[Any] = [coco_mask.encode(np.asfortranarray(mask, np.uint8)) for mask in masks.cpu().numpy()]
    return [{"size": list(rle["size"]), "counts": rle["counts"].decode()} for rle in encoded]

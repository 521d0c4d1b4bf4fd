"""COCO's polygons, run-length encodings and panoptic PNGs, to and from boolean tensors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from hotcoco import mask as coco_mask
from torch import Tensor

from fastdetr.data.images import read_image
from fastdetr.data.split import ImageRecord


def decode_shapes(shapes: Sequence[Any], image: ImageRecord) -> Tensor:
    if image.segments_path is not None:
        red, green, blue = read_image(Path(image.segments_path), image.size).int()
        return red + (green << 8) + (blue << 16) == torch.tensor(shapes, dtype=torch.int32).view(-1, 1, 1)
    masks = np.zeros((len(shapes), *image.size), bool)
    for mask, shape in zip(masks, shapes, strict=True):
        if not shape:
            raise ValueError(f"an object of {image.path} has no segmentation, which masks need")
        if isinstance(shape, dict):
            if tuple(shape["size"]) != image.size:
                raise ValueError(f"a mask of {image.path} has size {shape['size']}, not the image's {list(image.size)}")
            encoded: Any = shape if isinstance(shape["counts"], str) else coco_mask.frPyObjects(shape, *image.size)
            mask[:] = coco_mask.decode(encoded).reshape(image.size)
        elif polygons := [polygon for polygon in shape if len(polygon) >= 6]:
            mask[:] = coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(polygons, *image.size)))
    return torch.from_numpy(masks)


def encode_masks(masks: Tensor) -> list[dict[str, Any]]:
    """Run-length encodings that JSON can hold."""
    encoded: list[Any] = [coco_mask.encode(np.asfortranarray(mask, np.uint8)) for mask in masks.cpu().numpy()]
    return [{"size": list(rle["size"]), "counts": rle["counts"].decode()} for rle in encoded]

"""Selective-search region proposals, cached on disk by the image's content."""

import hashlib
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional

from fastdetr.data.sizing import resized
from fastdetr.runtime.files import cache_folder

MOST_PROPOSALS = 2000
_SEARCH_SIZE = 375
_SEARCH_MAX_SIZE = 500


def proposals_for(pixels: Tensor) -> Tensor:
    """Returns the proposed regions of a uint8 image [3, H, W], as pixel corners [N, 4]."""
    size = pixels.shape[1], pixels.shape[2]
    small = functional.resize(pixels, list(resized(size, min(_SEARCH_SIZE, *size), _SEARCH_MAX_SIZE)))
    image = np.ascontiguousarray(small.permute(1, 2, 0).numpy()[..., ::-1])
    folder = cache_folder("proposals")
    digest = hashlib.sha256(image.tobytes() + str(image.shape).encode()).hexdigest()
    cached = folder / f"{digest}.npy"
    if not cached.exists():
        boxes = _search(image)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:  # several workers may meet one image
            np.save(file, boxes)
        Path(file.name).replace(cached)
    corner, extent = torch.from_numpy(np.load(cached)).float().chunk(2, 1)
    scale = torch.tensor([size[1] / image.shape[1], size[0] / image.shape[0]])
    return torch.cat([corner * scale, (corner + extent) * scale], 1)


def _search(image: np.ndarray) -> np.ndarray:
    try:
        from cv2 import ximgproc
    except ImportError:
        raise ModuleNotFoundError(
            "selective search needs OpenCV's contrib modules: install fastdetr[proposals]"
        ) from None
    search = ximgproc.segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(image)
    search.switchToSelectiveSearchFast()
    return np.asarray(search.process(), np.int32).reshape(-1, 4)[:MOST_PROPOSALS]

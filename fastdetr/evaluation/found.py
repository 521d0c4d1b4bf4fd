from typing import Any, NamedTuple

import numpy as np


class Found(NamedTuple):
    """One image's detections."""

    scores: np.ndarray
    classes: np.ndarray  # indices into the split's classes
    coords: np.ndarray  # (x1, y1, x2, y2) in pixels
    masks: list[dict[str, Any]] | None = None  # run-length encoded


class Curve(NamedTuple):
    name: str
    recall: np.ndarray
    precision: np.ndarray

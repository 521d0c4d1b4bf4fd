"""What the metrics take and give."""

from typing import NamedTuple

import numpy as np

from fastdetr.data.masks import RunLengths


class Found(NamedTuple):
    """One image's N detections."""

    scores: np.ndarray  # [N]
    classes: np.ndarray  # [N], indices into the split's classes
    coords: np.ndarray  # [N, 4], (x1, y1, x2, y2) in pixels
    masks: list[RunLengths] | None = None


class Curve(NamedTuple):
    """Precision against recall, for one class or threshold."""

    name: str
    recall: np.ndarray
    precision: np.ndarray

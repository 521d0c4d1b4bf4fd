"""Box geometry. Coordinates come first here, [4, ...], so that every operation is a dense one."""

from torch import Tensor


def corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """(cx, cy, w, h) [4, ...] to the top-left and bottom-right corners, each [2, ...]."""
    centre, size = boxes.chunk(2)
    return centre.add(size, alpha=-0.5), centre.add(size, alpha=0.5)

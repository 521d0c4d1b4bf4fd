"""The sizes of feature levels as Python integers, for callers that hold them in a tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fastdetr.ops.deformable_attention import Shapes

# For each device tensor that has been read: its version then, and its values.
_read: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


def level_shapes(shapes: Tensor | Shapes, starts: Tensor | Sequence[int] | None = None) -> Shapes:
    """Returns each level's (height, width).

    A model hands all its layers the same tensors, so a GPU is waited for once and not in every layer.

    Args:
        shapes: An [L, 2] tensor, or pairs of integers.
        starts: Each level's first pixel. It is checked, unless only that would need a wait.
    """
    if isinstance(starts, Tensor) and not isinstance(shapes, Tensor):
        return shapes
    pairs = _values(shapes) if isinstance(shapes, Tensor) else shapes
    if starts is None:
        return pairs
    given = _values(starts) if isinstance(starts, Tensor) else list(starts)
    expected = [sum(height * width for height, width in pairs[:level]) for level in range(len(pairs))]
    if given != expected:
        raise ValueError(f"levels of shapes {pairs} must start at {expected}, got {given}")
    return pairs


@torch.compiler.disable
def _values(tensor: Tensor) -> list:
    # An inference tensor does not count its changes.
    version = None if tensor.is_cpu or tensor.is_inference() else getattr(tensor, "_version", None)
    if version is None:
        return tensor.tolist()
    if tensor not in _read or _read[tensor][0] != version:
        _read[tensor] = version, tensor.tolist()
    return _read[tensor][1]

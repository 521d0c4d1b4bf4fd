"""A stand-in for the CUDA extension that Deformable DETR and its descendants compile, with its two functions."""

import sys

from torch import Tensor

from fastdetr.nn.level_shapes import level_shapes
from fastdetr.ops.deformable_attention import checked_inputs, deformable_attention, gradients
from fastdetr.runtime.log import warn_once

_EXTENSIONS = ("MultiScaleDeformableAttention", "groundingdino._C")


def provide_deformable_attention() -> None:
    """Makes `import MultiScaleDeformableAttention` give fastdetr's op, on a CPU as on a GPU.

    Call it before importing Deformable-DETR, DINO, Mask2Former, MaskDINO or GroundingDINO. They then have nothing
    to compile.
    """
    stand_in = sys.modules[__name__]
    for name in _EXTENSIONS:
        if sys.modules.get(name) not in (None, stand_in):
            warn_once(f"{name} is already imported, and code that imported it keeps it; provide the op earlier")
        sys.modules[name] = stand_in


def ms_deform_attn_forward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    im2col_step: int,
) -> Tensor:
    """`ops.deformable_attention` with the extension's arguments. `im2col_step` only ever sized its launches."""
    return deformable_attention(value, level_shapes(spatial_shapes, level_start_index), sampling_loc, attn_weight)


def ms_deform_attn_backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    grad_output: Tensor,
    im2col_step: int,
) -> list[Tensor]:
    """Returns the gradients of `value`, `sampling_loc` and `attn_weight`, from that of the output [B, Q, M * D]."""
    inputs = checked_inputs(value, level_shapes(spatial_shapes, level_start_index), sampling_loc, attn_weight)
    grad_value, grad_locations, grad_weights = gradients(inputs, grad_output)
    return [grad_value, grad_locations.reshape(sampling_loc.shape), grad_weights.reshape(attn_weight.shape)]

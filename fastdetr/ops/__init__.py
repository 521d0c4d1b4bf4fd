"""The public ops. Each checks its arguments, and then runs its kernel, its CPU version or its reference."""

from fastdetr.ops.add_layer_norm import add_layer_norm
from fastdetr.ops.attention import attention
from fastdetr.ops.bias_relu import bias_relu
from fastdetr.ops.box_iou import box_iou
from fastdetr.ops.deformable_attention import deformable_attention, deformable_attention_from_offsets
from fastdetr.ops.focal_loss import focal_loss
from fastdetr.ops.fold_weights import fold_weights
from fastdetr.ops.index_pairs import index_pairs
from fastdetr.ops.linear_assignment import linear_assignment
from fastdetr.ops.mask_cost import mask_cost
from fastdetr.ops.mask_loss import mask_loss
from fastdetr.ops.match_anchors import match_anchors
from fastdetr.ops.match_cost import match_cost
from fastdetr.ops.set_loss import set_loss
from fastdetr.ops.uncertain_points import uncertain_points

__all__ = [
    "add_layer_norm",
    "attention",
    "bias_relu",
    "box_iou",
    "deformable_attention",
    "deformable_attention_from_offsets",
    "focal_loss",
    "fold_weights",
    "index_pairs",
    "linear_assignment",
    "mask_cost",
    "mask_loss",
    "match_anchors",
    "match_cost",
    "set_loss",
    "uncertain_points",
]

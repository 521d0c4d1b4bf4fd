"""The public ops. Each validates its inputs, then runs its kernel or its reference."""

from fastdetr.ops.add_layer_norm import add_layer_norm
from fastdetr.ops.attention import attention
from fastdetr.ops.bias_relu import bias_relu
from fastdetr.ops.focal_loss import focal_loss
from fastdetr.ops.linear_assignment import linear_assignment
from fastdetr.ops.match_anchors import match_anchors
from fastdetr.ops.match_cost import match_cost
from fastdetr.ops.set_loss import set_loss

__all__ = [
    "add_layer_norm",
    "attention",
    "bias_relu",
    "focal_loss",
    "linear_assignment",
    "match_anchors",
    "match_cost",
    "set_loss",
]

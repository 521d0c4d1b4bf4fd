"""What follows a convolution or a linear layer."""

from typing import NamedTuple

from torch import Tensor

from fastdetr.reference.dropout import dropout


class Inputs(NamedTuple):
    values: Tensor  # [..., N]
    bias: Tensor | None  # [N]
    residual: Tensor | None  # [..., N]
    kept_rows: Tensor | None  # boolean [...]
    dropout_keys: Tensor | None
    dropout_p: float


def bias_relu(inputs: Inputs) -> Tensor:
    """Returns dropout(relu(values + bias + residual)) in the dtype of the values, zero outside the kept rows."""
    total = inputs.values
    if inputs.bias is not None:
        total = total + inputs.bias
    if inputs.residual is not None:
        total = total + inputs.residual
    if inputs.kept_rows is not None:
        total = total.where(inputs.kept_rows[..., None], 0)
    activated = total.to(inputs.values.dtype).relu()
    return dropout(activated, inputs.dropout_keys, inputs.dropout_p)

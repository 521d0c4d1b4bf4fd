from torch import Tensor

from fastdetr.reference.dropout import dropout


def bias_relu(
    values: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    kept_rows: Tensor | None,
    dropout_keys: Tensor | None,
    dropout_p: float,
) -> Tensor:
    total = values
    for addend in (bias, residual):
        if addend is not None:
            total = total + addend
    if kept_rows is not None:
        total = total.where(kept_rows[..., None], 0)
    return dropout(total.to(values.dtype).relu(), dropout_keys, dropout_p)

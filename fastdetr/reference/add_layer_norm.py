import torch.nn.functional as F
from torch import Tensor

from fastdetr.reference.dropout import dropout


def add_layer_norm(
    branch: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    dropout_keys: Tensor | None,
    dropout_p: float,
    eps: float,
) -> Tensor:
    total = residual + dropout(branch, dropout_keys, dropout_p)
    return F.layer_norm(total.to(weight.dtype), weight.shape, weight, bias, eps).to(weight.dtype)

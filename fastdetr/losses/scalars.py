"""The ops take and return vectors, and callers have one scalar for each loss and each weight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdetr.runtime.constants import constant


def weight_vector(weights: Sequence[Tensor | float], device: torch.device) -> Tensor:
    """Returns the weights as one fp32 vector. A weight that is a tensor keeps its gradient, since it may be learned."""
    if not any([isinstance(weight, Tensor) for weight in weights]):
        return constant(tuple([float(weight) for weight in weights]), device)
    entries = [weight if isinstance(weight, Tensor) else constant((float(weight),), device) for weight in weights]
    return torch.cat([entry.to(device, torch.float32).reshape(1) for entry in entries])


def separate_scalars(losses: Tensor) -> Sequence[Tensor]:
    """Returns each entry of `losses`, in row-major order, for one launch in all.

    Trainers scale losses in place, which autograd refuses for the results of `unbind`.
    """
    if torch.compiler.is_compiling():
        return [entry.clone() for entry in losses.flatten().unbind()]
    return _Separate.apply(losses)


class _Separate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, losses: Tensor) -> tuple[Tensor, ...]:
        ctx.shape = losses.shape
        ctx.set_materialize_grads(False)  # each unused entry would cost a launch
        entries = losses.clone(memory_format=torch.contiguous_format).flatten().unbind()
        return tuple([entry.data for entry in entries])  # they share memory, but no entry

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensor | None:
        given = [grad for grad in grads if grad is not None]
        if not given:
            return None
        if len(given) == len(grads):
            return torch.stack(given).view(ctx.shape)
        zero = torch.zeros_like(given[0])
        return torch.stack([zero if grad is None else grad for grad in grads]).view(ctx.shape)

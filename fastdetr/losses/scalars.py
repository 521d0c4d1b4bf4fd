"""The ops return all losses in one tensor, and callers expect one scalar each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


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

"""The ops work on all layers stacked, while callers pass and expect one tensor per layer. This converts, where it
can without a copy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdetr.runtime.constants import constant

_BYTES_WORTH_A_CHECK = 1 << 16


def stacked(layers: list[Tensor]) -> Tensor:
    """torch.stack, only to be read. A model's heads usually made all layers as one tensor already."""
    first = layers[0]
    if torch.compiler.is_compiling() or first.nbytes < _BYTES_WORTH_A_CHECK or first._base is None:
        return torch.stack(layers)
    in_a_row = all(
        layer._base is first._base
        and layer.shape == first.shape
        and layer.is_contiguous()
        and layer.storage_offset() == first.storage_offset() + index * first.numel()
        for index, layer in enumerate(layers)
    )
    return _InARow.apply(*layers) if in_a_row else torch.stack(layers)


class _InARow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *layers: Tensor) -> Tensor:
        first = layers[0]
        return first.as_strided((len(layers), *first.shape), (first.numel(), *first.stride())).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad.unbind()


def scalars(losses: Tensor) -> Sequence[Tensor]:
    """Each entry, without a launch. Unlike `unbind`'s, they may be scaled in place, as trainers do."""
    flat = losses.reshape(-1)
    return [entry.clone() for entry in flat.unbind()] if torch.compiler.is_compiling() else _Scalars.apply(flat)


class _Scalars(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: Tensor) -> tuple[Tensor, ...]:
        ctx.scalars_of = flat
        return tuple([entry.data for entry in flat.unbind()])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return torch.stack(grads)


def weighted_total(values: list[Tensor], weights: list[float]) -> Tensor:
    """If the values are all of one `scalars` call, untouched, this needs no stacking in either direction."""
    source = None if torch.compiler.is_compiling() else values[0].grad_fn
    flat = getattr(source, "scalars_of", None)
    if flat is not None:
        by_place = {value.output_nr: w for value, w in zip(values, weights, strict=True) if value.grad_fn is source}
        if len(by_place) == len(values) == flat.numel():
            return flat.dot(constant(tuple([by_place[place] for place in range(len(values))]), flat.device))
    flat = torch.stack([value if value.dim() == 0 else value.squeeze() for value in values])
    return flat.float().dot(constant(tuple(weights), flat.device))

"""Folds frozen norms into all of a network's convolution weights at once."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastdetr.ops.machinery.library import launched_by
from fastdetr.ops.machinery.samples import Draw, Sample
from fastdetr.ops.machinery.validation import KERNEL_DTYPES, check_same_device, unsupported_dtype
from fastdetr.ops.registry import Op
from fastdetr.reference import fold_weights as reference
from fastdetr.reference.fold_weights import Inputs

Shape = tuple[int, int, int, int]


def fold_weights(weights: Sequence[Tensor], scales: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Multiplies each output channel of each weight by its scale. On a GPU, all share one kernel in each direction.

    Args:
        weights: Convolution weights [N, C, h, w] of one dtype.
        scales: For each weight, its N factors. They get no gradient.
        dtype: The dtype of the results.

    Returns:
        Each scaled weight, in channels-last memory. They can be differentiated once.
    """
    if not weights or len(weights) != len(scales):
        raise ValueError(f"there must be a weight, and a scale for each; got {len(weights)} and {len(scales)}")
    for weight, scale in zip(weights, scales, strict=True):
        if weight.dim() != 4 or weight.dtype != weights[0].dtype or scale.numel() != weight.shape[0]:
            given = f"{weight.dtype} {tuple(weight.shape)} and {tuple(scale.shape)}"
            raise ValueError(f"weights must be [N, C, h, w] of one dtype, with N scales each; got {given}")
        if scale.requires_grad:
            raise ValueError("scales get no gradient, so detach them")
        check_same_device(weights=weights[0], weight=weight, scale=scale)
    return list(_Fold.apply(scales, dtype, *weights))


class _Fold(torch.autograd.Function):
    """The gradient is the same op, back to the weights' dtype and layout."""

    @staticmethod
    def forward(ctx: Any, scales: Sequence[Tensor], dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        folded = _scaled(weights, scales, dtype, channels_last=True)
        ctx.scales = scales
        ctx.dtype = weights[0].dtype
        ctx.set_materialize_grads(False)
        pairs = zip(folded, weights, strict=True)
        ctx.mark_non_differentiable(*[result for result, weight in pairs if not weight.requires_grad])
        return tuple(folded)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        given = {place: grad for place, grad in enumerate(grads) if grad is not None}
        results: dict[int, Tensor] = {}
        if given:
            scales = [ctx.scales[place] for place in given]
            unfolded = _scaled(list(given.values()), scales, ctx.dtype, channels_last=False)
            results = dict(zip(given, unfolded, strict=True))
        return None, None, *[results.get(place) for place in range(len(grads))]


def _scaled(
    weights: Sequence[Tensor], scales: Sequence[Tensor], dtype: torch.dtype, channels_last: bool
) -> list[Tensor]:
    scale = torch.cat([scale.flatten() for scale in scales])
    entries = OP(Inputs(scale, list(weights), dtype, channels_last))
    results = []
    for part, weight in zip(entries.split([weight.numel() for weight in weights]), weights, strict=True):
        outputs, channels, height, width = weight.shape
        if channels_last:
            results.append(part.view(outputs, height, width, channels).permute(0, 3, 1, 2))
        else:
            results.append(part.view(weight.shape))
    return results


def _declines(inputs: Inputs) -> str | None:
    if inputs.dtype not in KERNEL_DTYPES:
        return f"it gives fp16, bf16 and fp32, not {inputs.dtype}"
    if sum(weight.numel() for weight in inputs.weights) >= 2**31:
        return "it takes under 2^31 entries"
    if inputs.dtype == torch.bfloat16 and inputs.scale.is_cpu:
        return "Triton's interpreter computes bf16 wrongly"
    return unsupported_dtype(inputs.scale, inputs.weights[0])


def _variant(inputs: Inputs) -> str:
    """Named after its 16-bit side, so that the forward pass's check covers the backward pass too."""
    dtype = inputs.weights[0].dtype if inputs.dtype == torch.float32 else inputs.dtype
    return str(dtype).removeprefix("torch.")


@launched_by("fold_weights", "fastdetr.kernels.fold_weights.forward")
def _forward(inputs: Inputs) -> Tensor:
    return inputs.scale.new_empty(sum([weight.numel() for weight in inputs.weights]), dtype=inputs.dtype)


def _weights(draw: Draw, *, dtype: torch.dtype, shapes: Sequence[Shape]) -> Inputs:
    weights = [draw.normal(*shape) for shape in shapes]
    return Inputs(draw.normal(sum(shape[0] for shape in shapes)), weights, dtype, channels_last=True)


def _gradients(draw: Draw, *, dtype: torch.dtype, shapes: Sequence[Shape]) -> Inputs:
    grads = [draw.normal(*shape, dtype=dtype).contiguous(memory_format=torch.channels_last) for shape in shapes]
    return Inputs(draw.normal(sum(shape[0] for shape in shapes)), grads, torch.float32, channels_last=False)


def _samples() -> Iterator[Sample]:
    small = [(5, 3, 7, 7), (16, 20, 1, 1), (1, 1, 1, 1), (9, 16, 3, 2)]
    for dtype in KERNEL_DTYPES:
        yield Sample("weights", partial(_weights, dtype=dtype, shapes=small), dtype)
        yield Sample("their gradients", partial(_gradients, dtype=dtype, shapes=small))
    stage = [(256, 1024, 1, 1), (256, 256, 3, 3), (1024, 256, 1, 1)] * 6
    half = torch.bfloat16
    yield Sample("a ResNet's stage", partial(_weights, dtype=half, shapes=stage), half, large=True)
    yield Sample("a ResNet stage's gradients", partial(_gradients, dtype=half, shapes=stage), large=True)


OP: Op[Inputs, Tensor] = Op(
    name="fold_weights",
    reference=reference.fold_weights,
    kernel=_forward,
    samples=_samples,
    declines=_declines,
    variant=_variant,
)

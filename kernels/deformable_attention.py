"""Launches the kernels of deformable attention."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from fastdetr.reference.deformable_attention import Inputs

from .deformable_attention_backward import FIXED_POINT_ONE, deformable_attention_backward
from .deformable_attention_forward import deformable_attention_forward
from .launching import ceil_div, next_power_of_two
from .tiling import tiling

_LOAD_BYTES = 16
_POINTS_PER_THREAD = 4


def forward(inputs: Inputs, output: Tensor) -> None:
    """Fills `output` [B, Q, M * D]."""
    if output.numel() == 0:
        return
    grid, arguments = _plan("deformable_attention_forward", inputs, widest_item=inputs.value.element_size())
    deformable_attention_forward[grid](Out=output, **arguments)


def backward(
    inputs: Inputs,
    grad_output: Tensor,
    references_needs_grad: bool,
    grad_value: Tensor,
    grad_locations: Tensor,
    grad_weights: Tensor,
    grad_references: Tensor,
) -> None:
    """Fills the four contiguous gradients, each shaped as its input; the last only if it is needed."""
    if grad_output.numel() == 0:
        grad_value.zero_()
        return
    bounds = None
    if inputs.repeatable or torch.are_deterministic_algorithms_enabled():
        bounds = _bounds(inputs, grad_output)
        sums = torch.zeros_like(grad_value, dtype=torch.int64)
    elif grad_value.dtype == torch.float32:
        sums = grad_value.zero_()
    else:
        sums = torch.zeros_like(grad_value, dtype=torch.float32)
    shares = None
    if references_needs_grad:
        shares = grad_references.new_empty(*inputs.weights.shape[:3], len(inputs.heights), grad_references.shape[-1])

    grid, arguments = _plan("deformable_attention_backward", inputs, widest_item=sums.element_size())
    deformable_attention_backward[grid](
        GradOut=grad_output.contiguous(),
        Bounds=bounds,
        GradValue=sums,
        GradLocations=grad_locations,
        GradWeights=grad_weights,
        GradReferences=shares,
        pixels=inputs.value.shape[1],
        **arguments,
    )

    if bounds is not None:
        torch.mul(sums.float().div_(FIXED_POINT_ONE.value), bounds[:, None, :, None], out=grad_value)
    elif sums is not grad_value:
        grad_value.copy_(sums)
    if shares is not None:
        summed = (2, 3) if grad_references.shape[2] == 1 else (2,)
        torch.sum(shares, summed, keepdim=True, out=grad_references.unsqueeze(2))


def _bounds(inputs: Inputs, grad_output: Tensor) -> Tensor:
    """Returns [B, M]: no sum in a head's share of the value's gradient can exceed this.

    It is not finite if a weight or a gradient is not, and then neither is any of that head's result.
    """
    weights = inputs.weights.float()
    if inputs.references is not None:
        weights = weights.softmax(-1)
    largest = grad_output.unflatten(2, inputs.value.shape[2:]).abs().amax(-1)
    return (weights.abs().sum(-1) * largest).sum(1).clamp_min(torch.finfo(torch.float32).tiny)


def _plan(kernel: str, inputs: Inputs, widest_item: int) -> tuple[tuple[int], dict[str, Any]]:
    """The grid, and the arguments that both kernels take. `widest_item` is the bytes of a channel that is gathered
    or scattered."""
    batch, queries, heads, points = inputs.weights.shape
    head_dim = inputs.value.shape[-1]
    # Strides are passed in this unit, which tells the compiler how wide a load may be.
    stride_unit = math.gcd(head_dim, _LOAD_BYTES // inputs.value.element_size())
    value = inputs.value
    if value.stride(3) != 1 or math.gcd(*value.stride()[:3]) % stride_unit != 0:
        value = value.contiguous()

    options = tiling(kernel, value.device)
    block_d = next_power_of_two(head_dim)
    block_p = next_power_of_two(points)
    # One vector of each tile for each thread gives all tiles one layout, so nothing passes through shared memory.
    channels_per_thread = min(stride_unit, _LOAD_BYTES // widest_item)
    threads_per_query = max(1, block_d // channels_per_thread, block_p // _POINTS_PER_THREAD)
    block_q = max(1, 32 * options["num_warps"] // threads_per_query)
    references = inputs.references
    arguments = {
        "Value": value,
        "Locations": inputs.locations.contiguous(),
        "Weights": inputs.weights.contiguous(),
        "References": None if references is None else references.contiguous(),
        "PointScales": None if inputs.point_scales is None else inputs.point_scales.contiguous(),
        # As floats, because Triton compiles again for integers in a tuple that are 1 or a multiple of 16.
        "heights": tuple(map(float, inputs.heights)),
        "widths": tuple(map(float, inputs.widths)),
        "offset_scale": inputs.offset_scale,
        "queries": queries,
        "image_stride": value.stride(0) // stride_unit,
        "pixel_stride": value.stride(1) // stride_unit,
        "head_stride": value.stride(2) // stride_unit,
        "STRIDE_UNIT": stride_unit,
        "HEADS": heads,
        "HEAD_DIM": head_dim,
        "POINTS": points,
        "FIRST_POINTS": (0, *itertools.accumulate(inputs.points_per_level)),
        "REFERENCE_LEVELS": 1 if references is None else references.shape[2],
        "REFERENCE_SIZE": 0 if references is None else references.shape[3],
        "DISCRETE": inputs.discrete,
        "BLOCK_Q": block_q,
        "BLOCK_P": block_p,
        "BLOCK_D": block_d,
    }
    return (batch * ceil_div(queries, block_q) * heads,), arguments | options

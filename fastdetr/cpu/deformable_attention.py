"""Launches the C++ deformable attention in csrc/deformable_attention, which computes in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastdetr.reference.deformable_attention import Inputs
from fastdetr.runtime.constants import constant
from fastdetr.runtime.installation import cpu_instruction_set

if TYPE_CHECKING:
    from fastdetr import _native


def forward(inputs: Inputs, output: Tensor) -> None:
    """Fills `output` [B, Q, M * D]."""
    if output.numel() == 0:
        return
    with _problem(inputs) as problem, _in_fp32(output) as address:
        problem.forward(output=address, threads=torch.get_num_threads(), instruction_set=cpu_instruction_set())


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
    grad_output = grad_output.float().contiguous()
    shares = None
    if references_needs_grad:
        shares = grad_output.new_empty(*inputs.weights.shape[:3], len(inputs.heights), grad_references.shape[-1])
    with (
        _problem(inputs) as problem,
        _in_fp32(grad_value) as value_address,
        _in_fp32(grad_locations) as locations_address,
        _in_fp32(grad_weights) as weights_address,
    ):
        problem.backward(
            grad_output=grad_output.data_ptr(),
            grad_value=value_address,
            grad_locations=locations_address,
            grad_weights=weights_address,
            grad_references=_address(shares),
            threads=torch.get_num_threads(),
            instruction_set=cpu_instruction_set(),
        )
    if shares is not None:
        grad_references.copy_(shares.sum(2).sum_to_size(grad_references.shape))


@contextmanager
def _problem(inputs: Inputs) -> Iterator["_native.DeformableAttention"]:
    """Describes the inputs by address, and keeps their fp32 copies alive meanwhile."""
    from fastdetr import _native

    value = inputs.value.float()
    locations = inputs.locations.float().contiguous()
    weights = inputs.weights.float().contiguous()
    references = inputs.references
    if references is not None:
        references = references.float().expand(-1, -1, len(inputs.heights), -1).contiguous()
    point_scales = _point_scales(inputs)
    yield _native.DeformableAttention(
        value=value.data_ptr(),
        shape=value.shape,
        strides=value.stride(),
        locations=locations.data_ptr(),
        weights=weights.data_ptr(),
        references=_address(references),
        reference_size=0 if references is None else references.shape[-1],
        point_scales=point_scales.data_ptr(),
        queries=weights.shape[1],
        levels=list(zip(inputs.heights, inputs.widths, inputs.points_per_level, strict=True)),
        discrete=inputs.discrete,
    )


def _point_scales(inputs: Inputs) -> Tensor:
    """What multiplies each point's offset from a box, besides the box's size."""
    if inputs.point_scales is not None:
        return inputs.point_scales.float() * inputs.offset_scale
    scales = tuple(inputs.offset_scale / count for count in inputs.points_per_level for _ in range(count))
    return constant(scales, inputs.value.device)


@contextmanager
def _in_fp32(result: Tensor) -> Iterator[int]:
    """Gives the address at which to write the contiguous `result` in fp32, and rounds it afterwards if need be."""
    if result.dtype == torch.float32:
        yield result.data_ptr()
        return
    wide = torch.empty_like(result, dtype=torch.float32)
    yield wide.data_ptr()
    result.copy_(wide)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()

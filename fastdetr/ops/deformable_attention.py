"""Multi-scale deformable attention, from locations and weights or from offsets and logits."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from fastdetr.cpu import deformable_attention as cpu
from fastdetr.ops.machinery.deformable_samples import samples
from fastdetr.ops.machinery.library import differentiable, launched_by
from fastdetr.ops.machinery.validation import check_choice, check_same_device, check_shape, unsupported_dtype
from fastdetr.ops.registry import Op
from fastdetr.reference import deformable_attention as reference
from fastdetr.reference.deformable_attention import Inputs
from fastdetr.reference.precision import at_least_fp32

Shapes = Sequence[Sequence[int]]
Sampling = Literal["bilinear", "discrete"]
# The kernels hold a side in fp32, and a pixel's number, which may be two rows off the map, in int32.
MAX_SIDE = 2**24
MAX_PIXELS = 2**30


def deformable_attention(
    value: Tensor,
    shapes: Shapes,
    locations: Tensor,
    weights: Tensor,
    *,
    points_per_level: Sequence[int] | None = None,
    sampling: Sampling = "bilinear",
) -> Tensor:
    """Samples each head's value at a few points for each query, and sums the samples with the given weights.

    Args:
        value: [B, S, M, D] with any strides: M heads of D channels at the S pixels of all levels. The levels come
            one after another, each row by row.
        shapes: The (height, width) of each of the L levels, as Python integers.
        locations: [B, Q, M, P, 2], level by level, or [B, Q, M, L, P / L, 2]. Each is (x, y), with 0 and 1 at the
            level's edges.
        weights: Shaped as `locations` without its last dimension. They are used as they are, with no softmax.
        points_per_level: How many of the P points each level has. By default they have equally many.
        sampling: "bilinear" reads zeros off the map. "discrete" reads one pixel as RT-DETRv2 does, and gives the
            locations no gradient.

    Returns:
        [B, Q, M * D] in the dtype of `value`. It is NaN for a head of a query with a location that is not finite.
    """
    return OP(checked_inputs(value, shapes, locations, weights, points_per_level, sampling))


def deformable_attention_from_offsets(
    value: Tensor,
    shapes: Shapes,
    references: Tensor,
    offsets: Tensor,
    logits: Tensor,
    *,
    points_per_level: Sequence[int] | None = None,
    sampling: Sampling = "bilinear",
    offset_scale: float = 0.5,
    point_scales: Tensor | None = None,
) -> Tensor:
    """`deformable_attention` on what a module's linear layers give. Locations and weights are never stored.

    Args:
        value: [B, S, M, D], as for `deformable_attention`.
        shapes: The (height, width) of each of the L levels, as Python integers.
        references: [B, Q, L or 1, 2] points (x, y), or [B, Q, L or 1, 4] boxes (x, y, width, height).
        offsets: [B, Q, M, P, 2], or [B, Q, M, L, P / L, 2]. From a point, the location is
            point + offset / (level width, level height). From a box, it is
            centre + offset * point scale * box size * offset_scale.
        logits: Shaped as `offsets` without its last dimension. The weights are their softmax over all P points.
        points_per_level: How many of the P points each level has. By default they have equally many.
        sampling: "bilinear", or "discrete", which gives the offsets and references no gradient.
        offset_scale: See `offsets`.
        point_scales: [P] constants. By default a point's scale is 1 / the number of points on its level.

    Returns:
        [B, Q, M * D] in the dtype of `value`.
    """
    inputs = checked_inputs(value, shapes, offsets, logits, points_per_level, sampling, names=("offsets", "logits"))
    batch, queries, _, points = inputs.weights.shape
    levels = len(inputs.heights)
    if (
        references.dim() != 4
        or references.shape[:2] != (batch, queries)
        or references.shape[2] not in (1, levels)
        or references.shape[3] not in (2, 4)
    ):
        wanted = f"[{batch}, {queries}, {levels} or 1, 2 or 4]"
        raise ValueError(f"references must be {wanted}, got {list(references.shape)}")
    check_shape("point_scales", point_scales, (points,))
    check_same_device(value=value, references=references, point_scales=point_scales)
    if point_scales is not None:
        if point_scales.requires_grad and torch.is_grad_enabled():
            raise ValueError("point_scales gets no gradient; to learn it, multiply the offsets by it instead")
        point_scales = at_least_fp32(point_scales)
    if inputs.discrete:
        references = references.detach()
    references = at_least_fp32(references)
    return OP(inputs._replace(references=references, point_scales=point_scales, offset_scale=float(offset_scale)))


def checked_inputs(
    value: Tensor,
    shapes: Shapes,
    locations: Tensor,
    weights: Tensor,
    points_per_level: Sequence[int] | None = None,
    sampling: Sampling = "bilinear",
    names: tuple[str, str] = ("locations", "weights"),
) -> Inputs:
    """Checks the arguments of `deformable_attention`, and returns them as the op's inputs. `names` are for errors."""
    check_choice("sampling", sampling, ("bilinear", "discrete"))
    tensors = {"value": value, names[0]: locations, names[1]: weights}
    check_same_device(**tensors)
    for name, tensor in tensors.items():
        if not tensor.is_floating_point():
            raise ValueError(f"{name} must be floating-point, got {tensor.dtype}")
    if value.dim() != 4 or 0 in value.shape[2:]:
        raise ValueError(f"value must be [B, S, M, D] with at least one head and channel, got {list(value.shape)}")
    batch, pixels, heads, _ = value.shape
    heights, widths = _checked_sides(shapes, pixels)
    levels = len(heights)

    given = locations.shape
    has_levels = len(given) == 6 and given[3] == levels
    if not (has_levels or len(given) == 5) or (given[0], given[2], given[-1]) != (batch, heads, 2):
        wanted = f"[{batch}, Q, {heads}, P, 2] or [{batch}, Q, {heads}, {levels}, P / {levels}, 2]"
        raise ValueError(f"{names[0]} must be {wanted}, got {list(given)}")
    check_shape(names[1], weights, given[:-1])
    if has_levels:
        locations = locations.flatten(3, 4)
        weights = weights.flatten(3, 4)
    counts = _checked_counts(points_per_level, weights.shape[3], levels)
    if has_levels and max(counts) != min(counts):
        raise ValueError(f"{names[0]} has {given[4]} points on every level, but points_per_level is {counts}")

    discrete = sampling == "discrete"
    return Inputs(
        value=value,
        locations=locations.detach() if discrete else locations,
        weights=weights,
        references=None,
        point_scales=None,
        heights=heights,
        widths=widths,
        points_per_level=counts,
        offset_scale=1.0,
        discrete=discrete,
        repeatable=torch.are_deterministic_algorithms_enabled(),
    )


def _checked_sides(shapes: Shapes, pixels: int) -> tuple[list[int], list[int]]:
    if isinstance(shapes, Tensor):
        raise TypeError("shapes must be Python integers, since reading a tensor waits for a GPU; use shapes.tolist()")
    if len(shapes) == 0 or any(len(shape) != 2 for shape in shapes):
        raise ValueError(f"shapes must hold a (height, width) pair for each level, got {shapes}")
    heights = [height for height, _ in shapes]
    widths = [width for _, width in shapes]
    if not all(1 <= side <= MAX_SIDE for side in heights + widths) or pixels > MAX_PIXELS:
        raise ValueError(f"sides must be within 1..{MAX_SIDE}, with at most {MAX_PIXELS} pixels in all, got {shapes}")
    total = sum(height * width for height, width in shapes)
    if total != pixels:
        raise ValueError(f"shapes {shapes} add up to {total} pixels, but value has {pixels}")
    return heights, widths


def _checked_counts(points_per_level: Sequence[int] | None, points: int, levels: int) -> list[int]:
    if points_per_level is None:
        if points == 0 or points % levels != 0:
            raise ValueError(f"{points} points cannot be shared equally by {levels} levels; give points_per_level")
        return [points // levels] * levels
    counts = list(points_per_level)
    if len(counts) != levels or min(counts) < 1 or sum(counts) != points:
        raise ValueError(f"points_per_level must be {levels} positive counts that add up to {points}, got {counts}")
    return counts


def gradients(inputs: Inputs, grad_output: Tensor) -> tuple[Tensor, ...]:
    """The gradients of the value, the locations and the weights, for a caller with its own autograd function."""
    batch, _, heads, channels = inputs.value.shape
    check_shape("grad_output", grad_output, (batch, inputs.weights.shape[1], heads * channels))
    check_same_device(value=inputs.value, grad_output=grad_output)
    path = OP.choose(inputs).path
    if path == "kernel":
        return _backward(inputs, grad_output, False)[:3]
    if path == "cpu" and inputs.value.dtype != torch.float64:
        return _cpu_backward(inputs, grad_output, False)[:3]
    leaves = {name: getattr(inputs, name).detach().requires_grad_() for name in _GRADIENTS[:3]}
    with torch.enable_grad():
        output = reference.deformable_attention(inputs._replace(**leaves))
    return torch.autograd.grad(output, list(leaves.values()), grad_output)


def _output(inputs: Inputs) -> Tensor:
    batch, _, heads, channels = inputs.value.shape
    return inputs.value.new_empty(batch, inputs.weights.shape[1], heads * channels)


def _gradients(
    inputs: Inputs, grad_output: Tensor, references_needs_grad: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grad_references = grad_output.new_empty(0)
    if inputs.references is not None and references_needs_grad:
        grad_references = inputs.references.new_empty(inputs.references.shape)
    return (
        inputs.value.new_empty(inputs.value.shape),
        inputs.locations.new_empty(inputs.locations.shape),
        inputs.weights.new_empty(inputs.weights.shape),
        grad_references,
    )


_forward = launched_by("deformable_attention", "fastdetr.kernels.deformable_attention.forward")(_output)
_backward = launched_by("deformable_attention_backward", "fastdetr.kernels.deformable_attention.backward")(_gradients)
_cpu_forward = launched_by("deformable_attention_cpu", cpu.forward)(_output)
_cpu_backward = launched_by("deformable_attention_cpu_backward", cpu.backward)(_gradients)
_GRADIENTS = ("value", "locations", "weights", "references")
_in_cpp = differentiable(_cpu_forward, _cpu_backward, outputs=["output"], gradients=_GRADIENTS)


def _on_cpu(inputs: Inputs) -> Tensor:
    return reference.deformable_attention(inputs) if inputs.value.dtype == torch.float64 else _in_cpp(inputs)


def _declines(inputs: Inputs) -> str | None:
    return unsupported_dtype(inputs.value, inputs.locations, inputs.weights, inputs.references, inputs.point_scales)


def _form(inputs: Inputs) -> str:
    """The dtype, and the option that changes most of the kernels' code, if any."""
    dtype = str(inputs.value.dtype).removeprefix("torch.")
    if inputs.repeatable:
        return f"{dtype} repeatable"
    return f"{dtype} discrete" if inputs.discrete else dtype


OP: Op[Inputs, Tensor] = Op(
    name="deformable_attention",
    reference=reference.deformable_attention,
    kernel=differentiable(_forward, _backward, outputs=["output"], gradients=_GRADIENTS),
    cpu=_on_cpu,
    cpu_is_native=True,
    samples=samples,
    gradients=_GRADIENTS,
    declines=_declines,
    variant=_form,
)

"""The exact, batched solver of the assignment problem."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from fastdetr.ops.machinery.library import launched_by
from fastdetr.ops.machinery.samples import Draw, Sample
from fastdetr.ops.machinery.validation import check_choice
from fastdetr.ops.registry import Op
from fastdetr.reference import linear_assignment as reference
from fastdetr.reference.linear_assignment import Inputs
from fastdetr.runtime.backends import on_host
from fastdetr.runtime.installation import cpu_instruction_set, why_no_extension, why_no_solver
from fastdetr.structures.results import Assignment

ALGORITHMS = ("hungarian", "auction")
MAX_SIDE = 2**20  # two-stage models match every pixel of their feature maps
MAX_ENTRIES = 16384**2
_SOLVER_BATCH_DIMS = 3


def linear_assignment(cost: Tensor, num_targets: Tensor | None = None, *, algorithm: str = "hungarian") -> Assignment:
    """Finds the cheapest one-to-one pairing of queries and targets in each problem of a batch.

    Args:
        cost: [..., Q, T], in any floating-point dtype and with any strides. `+inf` forbids a pair.
        num_targets: Integers that broadcast to [...]. Only so many of a problem's columns count.
        algorithm: "hungarian" or "auction". Both are exact.

    Returns:
        An Assignment. A problem that cannot be solved gets a non-zero status, and harms no other.
    """
    check_choice("algorithm", algorithm, ALGORITHMS)
    if cost.dim() < 2 or not cost.is_floating_point():
        raise ValueError(f"cost must be a floating-point [..., Q, T], got {cost.dtype} {tuple(cost.shape)}")
    if not is_within_limits(*cost.shape[-2:]):
        limits = f"at most {MAX_ENTRIES} costs (16384 x 16384), and no side longer than {MAX_SIDE}"
        raise ValueError(f"a problem may have {limits}; got {tuple(cost.shape[-2:])}")
    if num_targets is not None:
        num_targets = _counts_for(cost, torch.as_tensor(num_targets))
    if cost.dtype != torch.float64:
        cost = cost.float()
    return Assignment(*OP(Inputs(cost.detach(), num_targets, auction=algorithm == "auction")))


def is_within_limits(queries: int, targets: int) -> bool:
    """Whether the solver takes a problem of this size."""
    return queries * targets <= MAX_ENTRIES and queries <= MAX_SIDE and targets <= MAX_SIDE


def _counts_for(cost: Tensor, num_targets: Tensor) -> Tensor:
    batch = cost.shape[:-2]
    sizes = zip(reversed(num_targets.shape), reversed(batch), strict=False)
    broadcasts = num_targets.dim() <= len(batch) and all([size == 1 or size == full for size, full in sizes])
    if num_targets.is_floating_point() or not broadcasts:
        given = f"{num_targets.dtype} {tuple(num_targets.shape)}"
        raise ValueError(f"num_targets must be integers that broadcast to {tuple(batch)}, got {given}")
    if on_host(num_targets) and num_targets.numel():
        for count in num_targets.aminmax():
            if not 0 <= int(count) <= cost.shape[-1]:
                raise ValueError(f"num_targets must be within 0..{cost.shape[-1]}, got {int(count)}")
    return num_targets.to(cost.device, torch.int64, non_blocking=num_targets.is_cpu).expand(batch)


def _allocate(inputs: Inputs) -> tuple[Tensor, Tensor]:
    *batch, _, capacity = inputs.cost.shape
    return inputs.cost.new_empty((*batch, capacity), dtype=torch.int64), inputs.cost.new_empty(batch, dtype=torch.int32)


def _launch_extension(inputs: Inputs, query_of_target: Tensor, status: Tensor) -> None:
    from fastdetr import _native

    cost, counts, auction = inputs
    if cost.dim() - 2 > _SOLVER_BATCH_DIMS:
        cost = cost.flatten(0, -3)
        counts = None if counts is None else counts.flatten()
    batch = _native.Batch(
        cost.data_ptr(),
        cost.shape,
        cost.stride(),
        cost.dtype == torch.float64,
        0 if counts is None else counts.data_ptr(),
        () if counts is None else counts.stride(),
        query_of_target.data_ptr(),
        status.data_ptr(),
        auction,
    )
    if cost.is_cpu:
        _native.solve_on_cpu(batch, torch.get_num_threads(), cpu_instruction_set())
        return
    workspace = cost.new_empty(_native.cuda_workspace_bytes(batch), dtype=torch.uint8)
    stream = torch.cuda.current_stream(cost.device).cuda_stream
    _native.solve_on_cuda(batch, workspace.data_ptr(), cost.get_device(), stream)


def _launch_scipy(inputs: Inputs, query_of_target: Tensor, status: Tensor) -> None:
    solved_queries, solved_status = reference.linear_assignment(inputs)
    query_of_target.copy_(solved_queries)
    status.copy_(solved_status)


_with_extension = launched_by("linear_assignment", _launch_extension)(_allocate)
# Registered too, so that torch.compile does not trace into SciPy.
_with_scipy = launched_by("linear_assignment_scipy", _launch_scipy)(_allocate)
_has_extension = torch.compiler.assume_constant_result(lambda: why_no_extension() is None)


def _solve_on_host(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Without the CUDA solver, a copy to the C++ one still beats SciPy."""
    if not _has_extension():
        return _with_scipy(inputs)
    counts = None if inputs.num_targets is None else inputs.num_targets.cpu()
    query_of_target, status = _with_extension(Inputs(inputs.cost.cpu(), counts, inputs.auction))
    return query_of_target.to(inputs.cost.device), status.to(inputs.cost.device)


def _sample(draw: Draw, *, dtype: torch.dtype, queries: int, capacity: int, auction: bool = False) -> Inputs:
    return Inputs(draw.uniform(3, capacity, queries, dtype=dtype).mT, draw.counts(3, capacity), auction)


def _samples() -> Iterator[Sample]:
    for dtype in (torch.float32, torch.float64):
        make = partial(_sample, dtype=dtype)
        yield Sample("more queries than targets", partial(make, queries=100, capacity=20))
        yield Sample("more targets than queries, by auction", partial(make, queries=12, capacity=30, auction=True))
        yield Sample("beyond shared memory", partial(make, queries=3100, capacity=4))


OP: Op[Inputs, tuple[Tensor, Tensor]] = Op(
    name="linear_assignment",
    reference=_with_scipy,
    kernel=_with_extension,
    cpu=_with_extension,
    cpu_is_native=True,
    fallback=_solve_on_host,
    fallback_name="the host's solver",
    samples=_samples,
    declines=lambda inputs: None,
    language="CUDA",
    why_no_kernel=why_no_solver,
)

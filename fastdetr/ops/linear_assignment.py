from typing import Any

import torch
from torch import Tensor

from fastdetr.ops._library import define
from fastdetr.reference import linear_assignment as reference
from fastdetr.runtime.backends import cpu_instruction_set, on_host, use_kernel, why_no_kernel
from fastdetr.structures.results import Assignment

ALGORITHMS = ("hungarian", "auction")
MAX_SIDE = 16384
_SOLVER_BATCH_DIMS = 3


def linear_assignment(cost: Tensor, num_targets: Tensor | None = None, *, algorithm: str = "hungarian") -> Assignment:
    """Solves every [Q, T] problem in `cost` [..., Q, T] exactly.

    Only the first `num_targets` columns of a problem count; it broadcasts to the leading shape.
    `+inf` forbids a pair. A problem that cannot be solved gets a status and harms no other.
    """
    if algorithm not in ALGORITHMS:
        raise ValueError(f"algorithm must be one of {', '.join(ALGORITHMS)}, got {algorithm!r}")
    if cost.dim() < 2 or not cost.is_floating_point():
        raise ValueError(f"cost must be a floating-point [..., Q, T], got {cost.dtype} {tuple(cost.shape)}")
    if cost.shape[-1] > MAX_SIDE or cost.shape[-2] > MAX_SIDE:
        raise ValueError(f"a problem may be at most {MAX_SIDE} x {MAX_SIDE}, got {tuple(cost.shape[-2:])}")
    if num_targets is not None:
        num_targets = _counts_for(cost, torch.as_tensor(num_targets))
    if cost.dtype != torch.float64:
        cost = cost.float()
    # Without the CUDA solver, a copy to the C++ one still beats SciPy.
    compiled = use_kernel("linear_assignment", cost.device) or (
        not cost.is_cpu and use_kernel("linear_assignment", torch.device("cpu"))
    )
    return Assignment(*_op(cost.detach(), num_targets, algorithm == "auction", compiled))


def _counts_for(cost: Tensor, num_targets: Tensor) -> Tensor:
    batch = cost.shape[:-2]
    sizes = zip(reversed(num_targets.shape), reversed(batch), strict=False)
    if num_targets.is_floating_point() or num_targets.dim() > len(batch) or any([n != 1 and n != b for n, b in sizes]):
        given = f"{num_targets.dtype} {tuple(num_targets.shape)}"
        raise ValueError(f"num_targets must be integers that broadcast to {tuple(batch)}, got {given}")
    if on_host(num_targets) and num_targets.numel():
        lowest, highest = (int(count) for count in num_targets.aminmax())
        if lowest < 0 or highest > cost.shape[-1]:
            raise ValueError(f"num_targets must be within 0..{cost.shape[-1]}, got {lowest if lowest < 0 else highest}")
    return num_targets.to(cost.device, torch.int64, non_blocking=num_targets.is_cpu).expand(batch)


def _results(cost: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch = cost.shape[:-2]
    return cost.new_empty((*batch, cost.shape[-1]), dtype=torch.int64), cost.new_empty(batch, dtype=torch.int32)


def solve(cost: Tensor, num_targets: Tensor | None, auction: bool, compiled: bool) -> tuple[Tensor, Tensor]:
    if not compiled:
        return reference.linear_assignment(cost, num_targets)
    if not cost.is_cpu and why_no_kernel("linear_assignment", cost.device):
        query_of_target, status = solve(cost.cpu(), None if num_targets is None else num_targets.cpu(), auction, True)
        return query_of_target.to(cost.device), status.to(cost.device)
    from fastdetr import _native

    query_of_target, status = _results(cost)
    if cost.dim() - 2 > _SOLVER_BATCH_DIMS:
        cost, num_targets = cost.flatten(0, -3), None if num_targets is None else num_targets.flatten()
    counts = (0, ()) if num_targets is None else (num_targets.data_ptr(), num_targets.stride())
    batch = _native.Batch(
        cost.data_ptr(),
        cost.shape,
        cost.stride(),
        cost.dtype == torch.float64,
        *counts,
        query_of_target.data_ptr(),
        status.data_ptr(),
        auction,
    )
    if cost.is_cpu:
        _native.solve_on_cpu(batch, torch.get_num_threads(), cpu_instruction_set())
    else:
        workspace = cost.new_empty(_native.cuda_workspace_bytes(batch), dtype=torch.uint8)
        stream = torch.cuda.current_stream(cost.device).cuda_stream
        _native.solve_on_cuda(batch, workspace.data_ptr(), cost.get_device(), stream)
    return query_of_target, status


_op = define("linear_assignment", solve, _results)

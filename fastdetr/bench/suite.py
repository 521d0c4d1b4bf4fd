import re

import torch

from fastdetr.bench import deformable, layers, matching, whole_models
from fastdetr.bench.inputs import Inputs
from fastdetr.bench.measure import Workload


def workloads(inputs: Inputs) -> list[Workload]:
    return [
        workload for module in (matching, layers, deformable, whole_models) for workload in module.workloads(inputs)
    ]


def detector_workloads() -> list[Workload]:
    return list(whole_models.detector_workloads())


def select(
    workloads: list[Workload], device: torch.device, quick: bool = False, only: str | None = None
) -> list[Workload]:
    """`only` is a regular expression for "op workload"."""
    try:
        pattern = re.compile(only or "")
    except re.error as error:
        raise ValueError(f"{only!r} is not a regular expression: {error}") from None
    runnable = [
        workload
        for workload in workloads
        if (workload.quick or not quick) and (device.type == "cuda" or not workload.gpu_only)
    ]
    chosen = [workload for workload in runnable if pattern.search(f"{workload.op} {workload.name}")]
    if not chosen:
        raise ValueError(
            f"no workload matches {only!r}; the ops are {', '.join(dict.fromkeys(w.op for w in runnable))}"
        )
    return chosen

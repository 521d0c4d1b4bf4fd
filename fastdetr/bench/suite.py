"""All the workloads of `fastdetr bench`, and a choice among them."""

import re
from collections.abc import Sequence

import torch

from fastdetr.bench import deformable, detectors, inference, layers, matching, training
from fastdetr.bench.inputs import Inputs
from fastdetr.bench.workload import Workload


def workloads(inputs: Inputs) -> list[Workload]:
    """Returns the workloads of the ops, of inference and of training."""
    modules = matching, layers, deformable, inference, training
    return [workload for module in modules for workload in module.workloads(inputs)]


def detector_workloads(model: str = "all") -> list[Workload]:
    """Returns the workload of one detector from pixels to detections, or those of the usual five."""
    return [detectors.workload(name) for name in (detectors.USUAL if model == "all" else [model])]


def select(
    workloads: Sequence[Workload],
    device: torch.device,
    quick: bool = False,
    only: str | None = None,
    ops: Sequence[str] = (),
) -> list[Workload]:
    """Returns those that the device can run. `only` is a regular expression for "op workload", and `ops` lists ops."""
    try:
        pattern = re.compile(only or "")
    except re.error as error:
        raise ValueError(f"{only!r} is not a regular expression: {error}") from None
    runnable = [workload for workload in workloads if device.type == "cuda" or not workload.gpu_only]
    if quick:
        runnable = [workload for workload in runnable if workload.quick]
    known_ops = list(dict.fromkeys(workload.op for workload in runnable))
    for op in ops:
        if op not in known_ops:
            raise ValueError(f"no workload is of the op {op!r}; the ops are {', '.join(known_ops)}")
    chosen = [workload for workload in runnable if not ops or workload.op in ops]
    chosen = [workload for workload in chosen if pattern.search(f"{workload.op} {workload.name}")]
    if not chosen:
        raise ValueError(f"no workload matches {only!r}; the ops are {', '.join(known_ops)}")
    return chosen

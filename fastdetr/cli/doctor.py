from collections.abc import Callable
from typing import Any

import torch

from fastdetr import ops
from fastdetr.bench.inputs import random_coords
from fastdetr.bench.measure import device_name, versions
from fastdetr.cli.options import Doctor
from fastdetr.runtime.backends import backend, current_backend, describe, why_no_kernel
from fastdetr.structures.targets import Targets


def _samples(device: torch.device) -> dict[str, Callable[[], Any]]:
    x, boxes = torch.randn(1, 2, 40, 32, device=device), random_coords(1, 2, 40).to(device)
    labels = torch.arange(5, device=device)[None]
    targets = Targets(labels.repeat(2, 1), random_coords(2, 5).to(device), labels.new_tensor([5, 3]))
    anchors, corner_targets = boxes[0, 0].cumsum(1), Targets(targets.labels, targets.coords.cumsum(2), targets.counts)
    return {
        "attention": lambda: ops.attention(x, x, x),
        "add_layer_norm": lambda: ops.add_layer_norm(x, x, x[0, 0, 0], x[0, 0, 1]),
        "bias_relu": lambda: ops.bias_relu(x, x[0, 0, 0]),
        "match_cost": lambda: ops.match_cost(x, boxes, targets),
        "linear_assignment": lambda: ops.linear_assignment(x).query_of_target,
        "set_loss": lambda: ops.set_loss(x, boxes, targets, targets.labels[None]).terms,
        "match_anchors": lambda: ops.match_anchors(anchors, corner_targets, 0.4, 0.5),
        "focal_loss": lambda: ops.focal_loss(x[0, :, :5], targets.labels),
    }


def _verdict(sample: Callable[[], Any], has_kernel: bool) -> str:
    try:
        with backend("reference"):
            expected = sample()
        if not has_kernel:
            return "ok"
        with backend("fused"):
            torch.testing.assert_close(sample(), expected, rtol=1e-2, atol=1e-2)
    except Exception as error:  # finding out is this command's purpose
        return f"FAILED: {' '.join(str(error).split())[:300]}"
    return "ok, the kernel equals the reference"


def run(options: Doctor) -> int:
    print(versions("torchvision", "fastdetr"))
    print(f"backend {current_backend()}; torch built for CUDA {torch.version.cuda}; {torch.cuda.device_count()} GPUs")
    failed = False
    for device in [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]:
        print(f"\n{device}: {device_name(device)}")
        for op, sample in _samples(device).items():
            (code, reason), verdict = describe(op, device), _verdict(sample, why_no_kernel(op, device) is None)
            failed |= verdict.startswith("FAILED")
            print(f"  {op:<19}{code:<9}{verdict}{f' ({reason})' if reason else ''}")
    if why_no_kernel("linear_assignment", torch.device("cpu")) is None:
        from fastdetr import _native

        print(
            f"\nsolver extension: {_native.cpu_instruction_sets()[0]} on the CPU, "
            f"{'with' if _native.has_cuda else 'without'} CUDA"
        )
    return int(failed)

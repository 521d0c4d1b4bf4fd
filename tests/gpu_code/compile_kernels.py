"""Compiles every shipped kernel config for one architecture, without a GPU, and prints a JSON report.

The real launchers run on meta tensors, so the kernels are specialised as a real call would do it.
It needs a process of its own, in which Triton's interpreter is off.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from fastdetr.kernels import (
    add_layer_norm,
    attention,
    bias_relu,
    focal_loss,
    match_anchors,
    match_cost,
    set_loss,
    tiling,
)

compiled = {}


class StubDriver:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(kernel, grid):
    def launch(*args, **options):
        binary = kernel.warmup(*args, grid=grid, **options)
        compiled.setdefault(binary.hash, (binary, options))

    return launch


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def dropout(count):
    return empty(count, dtype=torch.int32), -1717986918, 1 / 0.9


def run_attention(dtype, size, tf32=False, queries=850, keys=850, padding=True, pairs=False, backward=True):
    q, k = (empty(length, 2, 8, size, dtype=dtype).permute(1, 2, 0, 3) for length in (queries, keys))
    shapes = [padding and (2, keys), padding and (2, queries), pairs and (queries, keys)]
    masks = [empty(*shape, dtype=torch.bool) if shape else None for shape in shapes]
    call = attention.Call(q, k, k, masks, dropout(1) if backward else (None, 0, 1.0), 0.2, tf32)
    lse = empty(2, 8, -(-queries // 128) * 128)
    call.forward(q, lse)
    if backward:
        call.backward(q, q, lse, q, k, k)


def run_loss(dtype, kind, boxes=True, queries=100, capacity=63):
    predictions = empty(6, 2, queries, 92, dtype=dtype), empty(6, 2, queries, 4, dtype=dtype)
    targets = empty(2, capacity, dtype=torch.int64), empty(2, capacity, 4), empty(2, dtype=torch.int64)
    softmax = kind in ("cross_entropy", "softmax_focal")
    match_cost.match_cost(*predictions, *targets, not softmax, 1.0, 5.0, 2.0 * boxes, 0.25, 2.0)
    inputs = set_loss.Inputs(
        *predictions, *targets, empty(6, 2, 1, capacity, dtype=torch.int64), empty(92) if softmax else None
    )
    scales = set_loss.forward(
        inputs, empty(6, 2, 1, dtype=torch.int32), None if boxes else empty(), kind, 0.25, 2.0, boxes
    )[2]
    set_loss.backward(inputs, empty(3, 6), scales, kind, 0.25, 2.0, boxes)


def run_epilogues(dtype, rows=1700, width=256):
    values = empty(rows, width, dtype=dtype)
    call = add_layer_norm.Call(values, empty(rows, width), empty(width), dropout(1), 1e-5)
    call.forward(empty(width), empty(rows, width))
    call.backward(empty(rows, width))
    bias_relu.bias_relu(values, empty(width), values, empty(rows, dtype=torch.bool), (None, 0, 1.0))
    bias_relu.bias_relu(values, None, None, None, dropout(1))


def run_anchors(dtype, anchors=200_000):
    match_anchors.match_anchors(
        empty(anchors, 4), empty(2, anchors % 50, 4), empty(2, dtype=torch.int64), 0.4, 0.5, True
    )
    for grad_sums in (None, empty(2)):
        focal_loss.focal_loss(
            empty(2, anchors, 91, dtype=dtype), empty(2, anchors, dtype=torch.int64), grad_sums, 0.25, 2.0
        )


def run_everything():
    for size in (32, 64, 128):
        run_attention(torch.bfloat16, size)
        run_attention(torch.float32, size, tf32=True)
        run_attention(torch.float32, size)
    run_attention(torch.float16, 32, padding=False, backward=False)
    run_attention(torch.float16, 16, pairs=True)
    attention.multiprocessors = lambda device: 132
    run_attention(torch.bfloat16, 32, queries=100)
    run_loss(torch.float32, "cross_entropy")
    run_loss(torch.float32, "softmax_focal", boxes=False)
    run_loss(torch.bfloat16, "focal")
    run_loss(torch.float16, "varifocal")
    run_loss(torch.float32, "iou_bce")
    run_anchors(torch.bfloat16)
    run_epilogues(torch.bfloat16)
    run_epilogues(torch.float16, width=2048)


def run_other_lengths():
    for length in (1, 128, 1023, 5504):
        run_attention(torch.bfloat16, 32, queries=length, keys=length + 1)
        run_attention(torch.bfloat16, 32, queries=100, keys=length)
        run_loss(torch.float32, "cross_entropy", queries=length, capacity=length)
        run_epilogues(torch.bfloat16, rows=length)
        run_anchors(torch.bfloat16, length)


def describe(binary, options):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {
        "name": binary.name,
        "options": options,
        "shared": binary.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "half": "f16>" in binary.asm["ttir"],
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", binary.asm["ptx"])),
    }


def prepare(capability):
    triton.runtime.driver.set_active(StubDriver(capability))
    JITFunction.__getitem__ = compile_instead_of_launching
    tiling.architecture = lambda device: f"sm_{capability}"


if __name__ == "__main__":
    prepare(int(sys.argv[1]))
    run_everything()
    known = set(compiled)
    run_other_lengths()
    recompiled = [binary.name for key, (binary, _) in compiled.items() if key not in known]
    print(json.dumps({"kernels": [describe(*entry) for entry in compiled.values()], "recompiled": recompiled}))

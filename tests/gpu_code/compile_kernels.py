"""Compiles the kernels of every large sample for one architecture, without a GPU, and prints a JSON report.

The real launchers run on meta tensors, so the kernels are specialised as a real call would do it.
It needs a process of its own, in which Triton's interpreter is off.
"""

import functools
import json
import re
import sys

import machine_code
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import fastdetr.ops  # noqa: F401
from fastdetr.kernels import tiling
from fastdetr.ops.machinery.checks import step_of
from fastdetr.ops.machinery.samples import Draw
from fastdetr.ops.registry import OPS

META = torch.device("meta")
compiled = {}
launched = []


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
        launched.append(binary.hash)

    return launch


def large_samples():
    return [(op, sample) for op in OPS.values() if op.language == "Triton" for sample in op.samples() if sample.large]


def run(op, sample, length=None):
    step_of(op.kernel, sample.make(Draw(META, length)), op.gradients if sample.trains else ())()


def compiled_for_new_lengths():
    """The kernels that each op's first large sample compiles anew at other lengths."""
    first_samples = dict(reversed(large_samples()))
    for op, sample in first_samples.items():
        run(op, sample, 512)  # attention splits its keys at this length, which is a form of its own
    known = set(compiled)
    for op, sample in first_samples.items():
        for length in (1, 128, 1023, 5504):
            run(op, sample, length)
    return [binary.name for key, (binary, _) in compiled.items() if key not in known]


def describe(binary, options):
    registers, stack = machine_code.resources(binary.asm["cubin"])
    return {
        "name": binary.name,
        "options": {name: value for name, value in options.items() if not torch.is_tensor(value)},
        "shared": binary.metadata.shared,
        "registers": registers,
        "stack": stack,
        "vector_loads": len(re.findall(r"ld\.global\.v[248]\.", binary.asm["ptx"])),
        "half": "f16>" in binary.asm["ttir"],
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", binary.asm["ptx"])),
    }


@functools.cache
def count(key):
    """What a kernel's hot code holds on sm_90."""
    binary, options = compiled[key]
    code = machine_code.disassemble(binary.asm["cubin"])
    hot = machine_code.hot_code(code)
    counts = {
        "kernel": binary.name,
        "instructions": len(hot),
        "loads_of_16_bits": machine_code.narrow_loads(hot),
        "serialised": machine_code.serialises_wgmma(binary.asm["ptx"]),
    }
    if binary.name.startswith("attention") and "BLOCK_K" in options:
        scores_per_thread = options["BLOCK_Q"] * options["BLOCK_K"] / (32 * binary.metadata.num_warps)
        counts["per_score"] = len(machine_code.softmax_loop(code)) / scores_per_thread
    return counts


def report(capability):
    prepare(capability)
    launches = {}
    for op, sample in large_samples():
        launched.clear()
        run(op, sample)
        launches[f"{op.name}: {sample.name} ({op.variant_of(sample)})"] = list(launched)
    result = {"recompiled": []}
    if capability == 90:
        result["counts"] = {name: [count(key) for key in keys] for name, keys in launches.items()}
        result["recompiled"] = compiled_for_new_lengths()
    return result | {"kernels": [describe(*entry) for entry in compiled.values()]}


def prepare(capability):
    triton.runtime.driver.set_active(StubDriver(capability))
    JITFunction.__getitem__ = compile_instead_of_launching
    tiling.architecture = lambda device: f"sm_{capability}"
    tiling.INTERPRETER_MULTIPROCESSORS = 132


if __name__ == "__main__":
    print(json.dumps(report(int(sys.argv[1]))))

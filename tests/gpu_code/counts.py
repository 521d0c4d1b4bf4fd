"""Prints what the compiled code and a training step hold. These are counts, not times, and need no GPU.

python tests/gpu_code/counts.py            prints them
python tests/gpu_code/counts.py --record   makes the kernels' instruction counts the limits of test_counts.py
"""

import functools
import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
RECORDED = HERE / "instruction_counts.json"


def triton_version():
    return importlib.metadata.version("triton")


@functools.cache
def compile_report(capability):
    """See compile_kernels.py."""
    command = [sys.executable, HERE / "compile_kernels.py", str(capability)]
    return json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))


def kernel_counts():
    """For each large sample, the counts of each kernel that it launches on sm_90."""
    return compile_report(90)["counts"]


def instructions():
    """For each large sample, the instructions in its kernels' hot code, in the order of their launches."""
    return {sample: [kernel["instructions"] for kernel in kernels] for sample, kernels in kernel_counts().items()}


def per_score(kernels):
    """Attention's instructions for one score, forward and backward."""
    return sum(kernel.get("per_score", 0) for kernel in kernels)


def solver_generic_accesses():
    import machine_code

    from fastdetr import _native

    code = machine_code.disassemble(Path(_native.__file__).read_bytes())
    assert code, "the extension has no code for sm_90"
    return machine_code.generic_accesses(code)


def step_counts(model):
    """See count_step.py."""
    command = [sys.executable, HERE.parent / "simulated_gpu/run", HERE / "count_step.py", model]
    environment = os.environ | {"SIMULATED_GPU_VALUES": "0", "TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output(command, env=environment))


def record():
    rows = [f"  {json.dumps(sample)}: {json.dumps(counts)}" for sample, counts in instructions().items()]
    RECORDED.write_text(f'{{"triton": "{triton_version()}", "instructions": {{\n' + ",\n".join(rows) + "\n}}\n")


def print_kernels():
    print(f"Hot code on sm_90, from Triton {triton_version()}")
    for sample, kernels in kernel_counts().items():
        print(sample + (f": {per_score(kernels):.1f} instructions per score" if per_score(kernels) else ""))
        for kernel in kernels:
            notes = [f"{kernel['instructions']:5} instructions"]
            if "per_score" in kernel:
                notes.append(f"{kernel['per_score']:.1f} per score")
            if kernel["loads_of_16_bits"]:
                notes.append(f"{kernel['loads_of_16_bits']} loads of 16 bits")
            if kernel["serialised"]:
                notes.append("serialised wgmma")
            print(f"    {kernel['kernel']:40}{', '.join(notes)}")


def main():
    from fastdetr import _native

    print_kernels()
    if _native.has_cuda:
        print(f"The solver's generic loads and stores: {solver_generic_accesses()}")
    print("DETR-R50's forward pass, criterion and backward pass at 800x1066, batch 2 and bf16")
    for model in ("fastdetr", "transformers", "patched"):
        step = step_counts(model)
        launches = f"{step['launches']} launches, {step['in_graph']} of them in a graph"
        print(f"    {model:14}{launches}, {step['bytes'] / 1e9:.2f} GB, {step['waits']} waits")


if __name__ == "__main__":
    record() if "--record" in sys.argv else main()

"""The CUDA solver's launch. The extension links its CUDA runtime statically, so the driver cannot stand in there."""

import ctypes
import os
import sys

import torch

from simulated_gpu import device

_MOST_EMULATED_COSTS = 100_000
_emulator = ctypes.CDLL(os.environ["SIMULATED_GPU_SOLVER"])
_emulator.count_costs.restype = ctypes.c_int64
_emulator.workspace_bytes.restype = ctypes.c_int64


def _described(batch):
    """A pybind11 object starts with a pointer to its C++ value."""
    return ctypes.c_void_p.from_address(id(batch) + object.__basicsize__)


def install():
    native = sys.modules["fastdetr._native"]

    def solve_on_cuda(batch, workspace, index, stream):
        described = _described(batch)
        costs = _emulator.count_costs(described)

        def step():
            if costs > _MOST_EMULATED_COSTS:
                native.solve_on_cpu(batch, 1, native.cpu_instruction_sets()[0])
            else:
                _emulator.emulate(described, ctypes.c_void_p(workspace))

        error, launches = device.launch(lambda: device.driver.simulated_launch(stream))
        if error:
            device.driver.cudaGetLastError()
            raise RuntimeError("operation failed due to a previous error during capture")
        device.tally("linear_assignment_kernel", launches, [torch.empty(costs, device="meta")], stream)
        if not device.thread.skips_values:
            device.submit(step, stream)

    # The emulator needs no nvcc, so this also serves an extension that was built without it.
    native.has_cuda = True
    native.cuda_workspace_bytes = lambda batch: _emulator.workspace_bytes(_described(batch))
    native.solve_on_cuda = solve_on_cuda
    native.check_cuda_kernel_loads = lambda index: None

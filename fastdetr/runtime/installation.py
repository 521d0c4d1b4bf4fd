"""What this installation can run. Each `why_no_` function returns the obstacle, or None if there is none."""

import functools
import importlib

import torch

NOT_NVIDIA = "the kernels are written for NVIDIA GPUs"
OLD_CARD = "the Triton kernels need compute capability 8.0 or newer"


@functools.cache
def why_no_extension() -> str | None:
    """Tries to import the C++ extension."""
    try:
        importlib.import_module("fastdetr._native")
    except ImportError as error:
        return f"the C++ extension is not built ({error}); install fastdetr with a C++ compiler present"
    return None


@functools.cache
def cpu_instruction_set() -> str:
    """The fastest instruction set that the extension has for this CPU, or "" without the extension."""
    if why_no_extension():
        return ""
    return importlib.import_module("fastdetr._native").cpu_instruction_sets()[0]


@functools.cache
def why_no_solver(device: torch.device) -> str | None:
    """Tries to load the C++ or CUDA assignment solver for the device."""
    if device.type == "cpu":
        return why_no_extension()
    if not _is_nvidia(device):
        return NOT_NVIDIA
    if why_no_extension():
        return why_no_extension()
    native = importlib.import_module("fastdetr._native")
    if not native.has_cuda:
        return "the extension was built without nvcc"
    try:
        native.check_cuda_kernel_loads(torch.cuda.current_device() if device.index is None else device.index)
    except RuntimeError as error:
        return f"{error}; reinstall fastdetr with CUDACXX set to an nvcc that suits this driver"
    return None


@functools.cache
def why_no_triton(device: torch.device) -> str | None:
    """Tries to start Triton for a GPU, or its interpreter for the CPU."""
    if device.type != "cpu" and not _is_nvidia(device):
        return NOT_NVIDIA
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        return f"Triton is not installed ({error})"
    if device.type == "cpu":
        return None if triton.knobs.runtime.interpret else "Triton needs a GPU, or TRITON_INTERPRET=1"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return OLD_CARD
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # it compiles a C helper here, which fails in many ways
        return f"Triton cannot start ({error})"
    return None


def _is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip

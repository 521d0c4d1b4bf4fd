"""Decides, for each call of an op, between its kernel and PyTorch."""

import functools
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastdetr.runtime.log import warn_once

BACKENDS = ("auto", "fused", "reference")

# One setting for the process rather than per thread: activation checkpointing runs the forward
# pass again on autograd's threads, and it must take the same path there.
_backend = os.environ.get("FASTDETR_BACKEND") or "auto"


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}, got {name!r}")
    return name


@contextmanager
def backend(name: str) -> Iterator[None]:
    """`auto` takes the fastest path, `fused` insists on the kernels, `reference` avoids them."""
    global _backend
    previous, _backend = _backend, _checked(name, "the backend")
    try:
        yield
    finally:
        _backend = previous


def current_backend() -> str:
    return _checked(_backend, "FASTDETR_BACKEND")


def on_host(tensor: torch.Tensor) -> bool:
    """Whether Python may look at the tensor's values, with no device to wait for and no compiler tracing."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def prefers_onednn(tensor: torch.Tensor) -> bool:
    """Whether to call oneDNN directly. Compilers and exporters get plain ops, and choose for themselves."""
    return (
        on_host(tensor)
        and tensor.dtype == torch.float32
        and tensor.numel() > 0
        and _backend == "auto"
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and not torch.jit.is_tracing()
    )


def use_kernel(op: str, device: torch.device, unsupported: str | None = None) -> bool:
    """Whether this call runs the kernel. `unsupported` says why the kernel cannot take its inputs."""
    return _use_kernel(current_backend(), op, device, unsupported)


@torch.compiler.assume_constant_result
def _use_kernel(name: str, op: str, device: torch.device, unsupported: str | None) -> bool:
    if name == "reference":
        return False
    if name == "auto" and op != "linear_assignment" and device.type not in ("cuda", "meta"):
        return False  # Triton's interpreter is for checking, never for speed
    reason = why_no_kernel(op, device) or unsupported
    if reason and name == "fused":
        raise RuntimeError(f"the fused backend cannot run {op} on {device}: {reason}")
    if reason:
        warn_once(f"{op} runs without its kernel on {device}: {reason}")
    return not reason


@functools.cache
def why_no_kernel(op: str, device: torch.device) -> str | None:
    """What keeps this installation from running the op's kernel on the device, if anything."""
    if device.type == "meta":
        return None  # stands in for a GPU, and runs only the shape rules
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        return "the kernels are written for NVIDIA GPUs"
    return _why_no_solver(device) if op == "linear_assignment" else _why_no_triton(device)


@functools.cache
def cpu_instruction_set() -> str:
    """The fastest that the extension has for this CPU; empty without the extension."""
    if why_no_kernel("linear_assignment", torch.device("cpu")):
        return ""
    return importlib.import_module("fastdetr._native").cpu_instruction_sets()[0]


def _why_no_solver(device: torch.device) -> str | None:
    try:
        solver = importlib.import_module("fastdetr._native")
    except ImportError as error:
        return f"the C++ extension is not built ({error}); install fastdetr with a C++ compiler present"
    if device.type == "cpu":
        return None
    if not solver.has_cuda:
        return "the extension was built without nvcc"
    try:
        solver.check_cuda_kernel_loads(torch.cuda.current_device() if device.index is None else device.index)
    except RuntimeError as error:
        return f"{error}; reinstall fastdetr with CUDACXX set to an nvcc that suits this driver"
    return None


def _why_no_triton(device: torch.device) -> str | None:
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        return f"Triton is not installed ({error})"
    if device.type == "cpu":
        return None if triton.knobs.runtime.interpret else "Triton needs a GPU, or TRITON_INTERPRET=1"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the Triton kernels need compute capability 8.0 or newer"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # it compiles a C helper here, which fails in many ways
        return f"Triton cannot start ({error})"
    return None


def describe(op: str, device: torch.device) -> tuple[str, str]:
    """Which code an op runs on the device under the current backend, and why if it is not the kernel."""
    solver = op == "linear_assignment"
    if current_backend() == "reference":
        return "SciPy" if solver else "PyTorch", "the backend is reference"
    reason = why_no_kernel(op, device)
    if solver and (reason is None or why_no_kernel(op, torch.device("cpu")) is None):
        return "CUDA" if device.type == "cuda" and reason is None else "C++", reason or ""
    if reason is None and device.type == "cpu":
        return (
            ("Triton interpreter", "")
            if current_backend() == "fused"
            else ("PyTorch", "Triton's interpreter is slower")
        )
    return ("SciPy" if solver else "PyTorch", reason) if reason else ("Triton", "")

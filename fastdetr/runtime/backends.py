"""The process-wide setting that tells the ops which of their versions they may run."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

BACKENDS = ("auto", "fused", "reference")

# One setting for the process rather than per thread: activation checkpointing runs the forward
# pass again on autograd's threads, and it must take the same path there.
_default = os.environ.get("FASTDETR_BACKEND") or "auto"
_backend = _default
# Blocks in different threads need not end in the order they began, so each removes its own entry.
_open_blocks: dict[object, str] = {}
_lock = threading.Lock()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Sets the backend for the whole process until the block ends. Where blocks overlap, the latest one counts.

    Args:
        name: "auto" takes the fastest correct path, "fused" insists on the kernels, and "reference" runs
            each op's plain formula.
    """
    global _backend
    _check(name, "the backend")
    block = object()
    with _lock:
        _open_blocks[block] = name
        _backend = name
    try:
        yield
    finally:
        with _lock:
            del _open_blocks[block]
            _backend = next(reversed(_open_blocks.values()), _default)


def current_backend() -> str:
    """Returns "auto", "fused" or "reference"."""
    _check(_backend, "FASTDETR_BACKEND")
    return _backend


def _check(name: str, source: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}, got {name!r}")


def on_host(tensor: torch.Tensor) -> bool:
    """Whether Python may look at the tensor's values, with no device to wait for and no compiler tracing."""
    return tensor.is_cpu and not torch.compiler.is_compiling()

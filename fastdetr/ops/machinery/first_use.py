"""Checks each form of a kernel before its first use on a card, and remembers the verdict on disk."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import fastdetr
from fastdetr.runtime.capture import is_capturing
from fastdetr.runtime.files import cache_folder
from fastdetr.runtime.log import logger

Check = Callable[[torch.device, str], None]
_PACKAGE = Path(fastdetr.__file__).parent
# The failure of each (op, variant, device) that this process has used, or None if it passed.
_verdicts: dict[tuple[str, str, torch.device], str | None] = {}
_lock = threading.Lock()


def why_unproven(op: str, variant: str, device: torch.device, check: Check) -> str | None:
    """Returns None if this form of the op's kernel has passed its check on this kind of card, and else the reason.

    Args:
        op: The op's name.
        variant: The form of the kernel.
        device: The card.
        check: Raises if the kernel is wrong. It runs now, unless a verdict is known or a capture is under way.
    """
    key = op, variant, device
    if key in _verdicts:
        return _verdicts[key]
    with _lock:
        if key in _verdicts:
            return _verdicts[key]
        try:
            _verdicts[key] = _explained(json.loads(_verdict_file(*key).read_text())["failure"])
        except (OSError, ValueError, LookupError, TypeError):
            if is_capturing(device):
                return "it has not been checked on this card yet, and cannot be during a capture; warm up first"
            logger.info(f"checking the {op} kernel ({variant}) against its reference, once for this card")
            remember(op, variant, device, _failure_of(lambda: check(device, variant), device))
        return _verdicts[key]


def remember(op: str, variant: str, device: torch.device, failure: str | None) -> None:
    """Records a verdict for this process and for later ones. `failure` is None for a kernel that passed."""
    _verdicts[op, variant, device] = _explained(failure)
    path = _verdict_file(op, variant, device)
    with contextlib.suppress(OSError):  # without a cache, each process checks for itself
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"failure": failure}))


def forget(device: torch.device) -> None:
    """Drops every verdict about this card, so that each kernel is checked again."""
    for key in [key for key in _verdicts if key[2] == device]:
        del _verdicts[key]
    with contextlib.suppress(OSError):
        for path in _folder(device).glob("*.json"):
            path.unlink()


def describe_failure(error: Exception) -> str:
    """One short line. Triton's compile errors start with the source and end with the cause."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 300 else '...' + text[-300:]}"


def _explained(failure: str | None) -> str | None:
    return failure and f"it failed its check on this card ({failure}); `fastdetr doctor` checks it again"


def _failure_of(check: Callable[[], None], device: torch.device) -> str | None:
    def isolated() -> None:
        # The caller may be autograd's own thread for this device, and is waiting.
        with torch.cuda.device(device), torch.autograd.set_multithreading_enabled(False):
            check()

    # A new thread has none of the caller's autocast, inference mode, checkpointing hooks or tracing.
    with _waits_allowed(), ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(isolated).result()
        except torch.OutOfMemoryError:
            raise  # that says nothing about the kernel
        except Exception as error:  # a compiler or a driver may raise anything
            return describe_failure(error)
    return None


@contextlib.contextmanager
def _waits_allowed() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    if mode == 0:
        yield
        return
    torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def _verdict_file(op: str, variant: str, device: torch.device) -> Path:
    return _folder(device) / f"{op} {variant}.json"


def _folder(device: torch.device) -> Path:
    card = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    identity = hashlib.sha256(repr((card, _software())).encode()).hexdigest()[:16]
    return cache_folder("checked_kernels") / identity


@functools.cache
def _software() -> tuple[str, ...]:
    """The versions that a verdict holds for. Our own code counts by content, since a checkout can be edited."""
    digest = hashlib.sha256()
    for pattern in ("kernels/*.py", "kernels/*.json", "ops/*.py", "_native*.so"):
        for path in sorted(_PACKAGE.glob(pattern)):
            digest.update(path.read_bytes())
    triton = [package.version for package in importlib.metadata.distributions(name="triton")]
    return torch.__version__, str(torch.version.cuda), *triton, fastdetr.__version__, digest.hexdigest()

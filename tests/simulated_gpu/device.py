"""What the parts of the simulator share: the driver, host aliases of device memory, and running or recording work.

Each launch has two halves. The real code runs against the driver, which allocates, checks and counts but computes
nothing. Then a *step* computes the values on the host, at the same addresses: at once, or at each replay of a graph.
"""

import ctypes
import math
import os
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

HAS_VALUES = os.environ["SIMULATED_GPU_VALUES"] != "0"
# Without values, only the blocks of the allocator's small pool are ever written. The rest stay zero and take no RAM.
LARGEST_SMALL_BLOCK = 1 << 20
PINNED, UNALLOCATED = -1, -2
SKIPS_VALUES = "skips values"  # a key in the metadata of autograd's nodes

driver = ctypes.PyDLL("libcuda.so.1")
driver.simulated_begin.argtypes = [ctypes.c_long]
driver.simulated_capture_id.argtypes = driver.simulated_owner.argtypes = [ctypes.c_void_p]
driver.simulated_launch.argtypes = [ctypes.c_void_p]

# Held while steps run, and while Triton compiles, since its interpreter patches the language for all threads.
lock = threading.RLock()
# Steps run on a thread of their own, which has none of the caller's autocast, hooks or modes.
_worker = ThreadPoolExecutor(1, "simulated GPU")


class _ThreadState(threading.local):
    is_launching = False  # inside the real half of a launch, whose inner ops need no values
    skips_values = False  # inside a kernel whose values come from its reference


thread = _ThreadState()


class Tape:
    """What a graph does at each replay."""

    def __init__(self):
        self.steps = []
        self.launches_by_name = Counter()
        self.bytes_by_name = Counter()
        self.seed_and_offset = []  # of the replay that is running
        self.drawn = 0  # how far the captured ops move the generator's offset


tapes = weakref.WeakValueDictionary()
_everything = Tape()


def tape_of(stream):
    """The tape that a stream's work goes to, or None if it is not being captured."""
    capture = driver.simulated_capture_id(stream)
    return tapes[capture] if capture else None


def current_stream(device):
    return torch._C._cuda_getCurrentRawStream(torch.cuda.current_device() if device.index is None else device.index)


def run_now(step):
    with lock:
        return _worker.submit(step).result()


def submit(step, stream):
    """Runs a step and returns its result, or adds it to the graph that the stream is capturing."""
    tape = tape_of(stream)
    return run_now(step) if tape is None else tape.steps.append(step)


def replay(tape):
    run_now(lambda: [step() for step in tape.steps])
    with lock:
        _everything.launches_by_name += tape.launches_by_name
        _everything.bytes_by_name += tape.bytes_by_name


def launch(real, expected_count=0):
    """Runs the real half of a launch. Returns its result, and how many launches it made.

    If it reads a number back from the device, as nonzero does to size its result, it gets `expected_count`.
    """
    if thread.is_launching:
        return real(), 0
    thread.is_launching = True
    driver.simulated_begin(expected_count)
    try:
        result = real()
    finally:
        launches = driver.simulated_end()
        thread.is_launching = False
    return result, launches


def tally(name, launches, tensors, stream):
    """Counts launches and their tensors' bytes under a name."""
    tape = tape_of(stream) or _everything
    moved = 0
    for tensor in tensors:
        distinct = math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        moved += distinct * tensor.element_size()
    with lock:
        tape.launches_by_name[name] += launches
        tape.bytes_by_name[name] += moved


def totals():
    """The fields of Counts, since the process began."""
    names = ("launches", "replayed_launches", "replays", "captures", "waits")
    from_driver = dict(zip(names, (ctypes.c_long * len(names)).in_dll(driver, "simulated_counts"), strict=True))
    with lock:
        launches, moved = _everything.launches_by_name.copy(), _everything.bytes_by_name.copy()
    return from_driver | {"launches_by_name": launches, "bytes_by_name": moved}


@contextmanager
def skipping_values():
    previous, thread.skips_values = thread.skips_values, True
    try:
        yield
    finally:
        thread.skips_values = previous


def backward_skips_values():
    """Whether this is the backward pass of a kernel whose values come from its reference."""
    node = torch._C._current_autograd_node()
    return node is not None and SKIPS_VALUES in node.metadata


def holds_values(tensor):
    return HAS_VALUES or not tensor.is_cuda or tensor.untyped_storage().nbytes() <= LARGEST_SMALL_BLOCK


def check_allocated(address):
    if driver.simulated_owner(address) == UNALLOCATED:
        raise RuntimeError(f"CUDA error: an illegal memory access was encountered, at {address:#x}")


class Alias:
    """A tensor's address and layout. Like a real graph, it does not keep the memory from being used again."""

    __slots__ = ("address", "copy", "dtype", "is_pageable", "shape", "strides")

    def __init__(self, tensor, captured=False):
        self.is_pageable = not tensor.is_cuda and driver.simulated_owner(tensor.data_ptr()) != PINNED
        if self.is_pageable and captured:
            tensor = self.copy = tensor.clone()  # a graph keeps the value that a host scalar had
        self.address, self.dtype = tensor.data_ptr(), tensor.dtype
        self.shape, self.strides = tensor.shape, tensor.stride()

    def tensor(self):
        """A CPU tensor over the same memory."""
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        if not self.is_pageable:
            check_allocated(self.address)
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        memory = _bytes_at(self.address, span * self.dtype.itemsize, 0x200)  # PyBUF_WRITE
        return torch.frombuffer(memory, dtype=self.dtype).as_strided(self.shape, self.strides)


_bytes_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def widened(tensor):
    """16-bit floats in fp32, which a GPU computes them in too, and which a CPU is quick at."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def leaves(value):
    """Everything inside nested lists, tuples and dicts."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def tensors_in(value):
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def mapped(value, kind, function):
    """Nested lists, tuples and dicts, with the function applied to each leaf of one kind."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {name: mapped(item, kind, function) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [mapped(item, kind, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def aliased(value, stream):
    """The same nest with an Alias for each tensor."""
    captured = tape_of(stream) is not None
    return mapped(value, torch.Tensor, lambda tensor: Alias(tensor, captured))


def zero(tensors, stream):
    """Without values, this stands for work on large tensors: those of its results that hold values become zeros."""
    aliases = [Alias(tensor) for tensor in tensors if holds_values(tensor)]
    if aliases:
        submit(lambda: [alias.tensor().zero_() for alias in aliases], stream)

"""CUDA graphs for a function of tensors, one for each combination of shapes."""

import contextlib
import gc
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fastdetr.runtime.log import logger

Tensors = Sequence[Tensor]
Result = TypeVar("Result")
MOST_GRAPHS = 64
CAPTURE_SECONDS = 100.0
# Left free for what a program allocates later, such as an optimiser's state.
SPARE_BYTES = 1 << 30

# Calls share their graphs' memory, and CUDA allows no wait for a device while another thread captures on it.
_lock = threading.RLock()
_enabled: "weakref.WeakSet[Graphs]" = weakref.WeakSet()


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    outputs: Tensors


class Graphs:
    """The graphs of one function, which share one memory pool. Any thread may call `run`, on any stream.

    The function runs eagerly the first two times that it gets some shapes, and is replayed from then on. Shapes stay
    eager beyond MOST_GRAPHS or CAPTURE_SECONDS, and if their graph would leave too little memory for an eager call.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs: dict[tuple, _Graph] = {}
        self._seen: set[tuple] = set()
        self._refused: set[tuple] = set()
        self._input_storage: dict[tuple[int, torch.dtype], Tensor] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._last_replay = torch.cuda.Event()
        self._capture_seconds = 0.0
        self._most_bytes_needed = 0
        with _lock:
            self._stream = _unused_stream(device)
            _enabled.add(self)

    def __len__(self) -> int:
        return len(self._graphs)

    @property
    def enabled(self) -> bool:
        """False once a capture has failed or the device has run out of memory."""
        return self in _enabled

    def run(self, function: Callable[..., Tensors], *inputs: Tensor) -> list[Tensor]:
        """Returns `function(*inputs)`, in tensors that no later call overwrites.

        It must be the same function in every call. It is not kept, so that its owner is in no reference cycle.
        """
        key = tuple((tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs)
        with _lock, torch.cuda.device(self.device):
            if key in self._graphs:
                return self._replay(self._graphs[key], inputs)
            if self._should_capture(key):
                return self._run_and_capture(key, function, inputs)
            self._seen.add(key)
        return list(function(*inputs))

    def disable(self, reason: str) -> None:
        """Frees all graphs and their memory, and captures no more."""
        logger.warning(f"running without CUDA graphs from here on, since {reason}")
        with _lock:
            _enabled.discard(self)
            self._last_replay.synchronize()
            self._graphs.clear()
            self._input_storage.clear()
            torch.cuda.empty_cache()

    def _should_capture(self, key: tuple) -> bool:
        within_limits = len(self._graphs) < MOST_GRAPHS and self._capture_seconds < CAPTURE_SECONDS
        return self.enabled and within_limits and key in self._seen and key not in self._refused

    def _replay(self, graph: _Graph, inputs: Tensors) -> list[Tensor]:
        self._last_replay.wait()
        for static, tensor in zip(graph.inputs, inputs, strict=True):
            static.copy_(tensor)
        graph.graph.replay()
        outputs = [output.clone() for output in graph.outputs]
        self._last_replay.record()
        return outputs

    def _run_and_capture(self, key: tuple, function: Callable[..., Tensors], inputs: Tensors) -> list[Tensor]:
        started = time.perf_counter()
        # cuBLAS and cuDNN set themselves up for each thread and stream, which they cannot do during a capture.
        _free_cache()
        with _on_stream(self._stream):
            warm_outputs = function(*inputs)
        outputs = [output.clone() for output in warm_outputs]
        needed = _free_cache()

        # The pool may grow by all that the call needs, and eager calls cannot use the pool.
        self._most_bytes_needed = max(self._most_bytes_needed, needed)
        if _free_bytes() < needed + self._most_bytes_needed + SPARE_BYTES:
            self._refused.add(key)
        else:
            self._capture(key, function, inputs)
        self._capture_seconds += time.perf_counter() - started
        return outputs

    def _capture(self, key: tuple, function: Callable[..., Tensors], inputs: Tensors) -> None:
        try:
            static = [self._static(position, tensor) for position, tensor in enumerate(inputs)]
            with _on_stream(self._stream), _capturing(self._pool) as graph:
                outputs = function(*static)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
        else:
            self._graphs[key] = _Graph(graph, static, outputs)
            return
        self.disable(f"a capture failed: {cause}")

    def _static(self, position: int, like: Tensor) -> Tensor:
        """All graphs read an input from the same memory, which doubles when one needs more."""
        layout = torch.empty_like(like, device="meta")
        storage = self._input_storage.get((position, like.dtype))
        if storage is None or len(storage) < like.numel():
            storage = self._input_storage[position, like.dtype] = like.new_empty(2 * like.numel())
        return storage.as_strided(layout.shape, layout.stride())


def with_memory_of_graphs(call: Callable[[], Result], device: torch.device) -> Result:
    """Returns `call()`. If that runs out of memory, all graphs on the device are disabled, and it is tried again."""
    with _lock:
        holders = [graphs for graphs in _enabled if graphs.device == device]
    if not holders:
        return call()
    with contextlib.suppress(torch.OutOfMemoryError):
        return call()
    for graphs in holders:
        graphs.disable(f"{device} needs their memory")
    return call()


def _unused_stream(device: torch.device) -> torch.cuda.Stream:
    """torch hands out 32 streams in turn. Deleting a graph frees its stream's cuBLAS workspace, even if another
    graph uses that too."""
    taken = {graphs._stream for graphs in _enabled}
    streams = [torch.cuda.Stream(device) for _ in range(len(taken) + 1)]
    return next((stream for stream in streams if stream not in taken), streams[0])


def _free_cache() -> int:
    """Waits for the current device, and returns how many bytes the allocator then gives back."""
    torch.cuda.synchronize()
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    return reserved - torch.cuda.memory_reserved()


def _free_bytes() -> float:
    free, total = torch.cuda.mem_get_info()
    allowed = total * torch.cuda.get_per_process_memory_fraction()
    return min(free, allowed - torch.cuda.memory_reserved())


@contextlib.contextmanager
def _on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    current = torch.cuda.current_stream()
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        current.wait_stream(stream)


@contextlib.contextmanager
def _capturing(pool: "torch.cuda._POOL_HANDLE") -> Iterator[torch.cuda.CUDAGraph]:
    """Unlike torch.cuda.graph, it raises the block's own error, and leaves torch usable after one."""
    with _no_garbage_collection():
        graph = _begin_capture(pool)
        try:
            yield graph
        except BaseException:
            with contextlib.suppress(RuntimeError):  # it says only that there was an earlier error
                _end_capture(graph, pool)
            raise
        _end_capture(graph, pool)


def _begin_capture(pool: "torch.cuda._POOL_HANDLE") -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # This may allocate the generator's state for all later graphs, so it must not make inference tensors.
    with torch.inference_mode(False):
        # Thread-local, or the loader's pinning thread and NCCL's watchdog would spoil the capture.
        graph.capture_begin(pool, capture_error_mode="thread_local")
    return graph


def _end_capture(graph: torch.cuda.CUDAGraph, pool: "torch.cuda._POOL_HANDLE") -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        _leave_capture_mode(pool)
        raise


def _leave_capture_mode(pool: "torch.cuda._POOL_HANDLE") -> None:
    """A spoilt capture leaves the generator in capture mode, and in torch 2.11 the allocator too."""
    index = torch.cuda.current_device()
    with contextlib.suppress(RuntimeError):  # later versions have already done this
        torch._C._cuda_endAllocateToPool(index, pool)
        torch._C._cuda_releasePool(index, pool)
    # Only a capture that ends well resets the generator. Replacing its state would cut other graphs off from it.
    graph = _begin_capture(torch.cuda.graph_pool_handle())
    torch.zeros(1, device=index)
    graph.capture_end()


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A collection may delete someone's graph, and that spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

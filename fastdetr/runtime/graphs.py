"""CUDA graphs for a function of tensors, one for each combination of shapes."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdetr.runtime.log import logger

Tensors = Sequence[Tensor]
MOST_GRAPHS = 64
CAPTURE_SECONDS = 100.0


class CudaRecorder:
    """Warms up and captures on one side stream, and into one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream, self.pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def run(self, function: Callable[[], Any]) -> Any:
        current = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        try:
            with torch.cuda.stream(self.stream):
                return function()
        finally:
            current.wait_stream(self.stream)

    def record(self, function: Callable[[], Tensors]) -> tuple[Callable[[], None], Tensors]:
        """A call that replays the function, and the tensors that it writes its results to."""
        graph = torch.cuda.CUDAGraph()

        def capture() -> Tensors:
            # Thread-local, or the loader's pinning thread and NCCL's watchdog would spoil the capture.
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                return function()
            finally:
                graph.capture_end()

        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()
        generator = torch.cuda.default_generators[self.stream.device.index]
        try:
            return graph.replay, self.run(capture)
        except RuntimeError:
            generator.graphsafe_set_state(generator.clone_state())  # a failed capture leaves it in capture mode
            raise


class _Graph(NamedTuple):
    inputs: Tensors
    replay: Callable[[], None]
    outputs: Tensors


class Graphed:
    """Runs `function` eagerly the first time it sees some shapes, which is the warm-up, and as a graph
    from the second time on. Results are copies, so graphs may share memory and replay in any order."""

    def __init__(self, function: Callable[..., Tensors], recorder: Any) -> None:
        self.function, self.recorder = function, recorder
        self.graphs: dict[Any, _Graph] = {}
        self.capture_seconds, self.failed = 0.0, False
        self._seen: set[Any] = set()
        self._storage: dict[Any, Tensor] = {}

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        key = tuple((tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs)
        has_room = len(self.graphs) < MOST_GRAPHS and self.capture_seconds < CAPTURE_SECONDS and not self.failed
        if key in self._seen and key not in self.graphs and has_room:
            self._capture(key, inputs)
        self._seen.add(key)
        if key not in self.graphs:
            return [output.clone() for output in self.recorder.run(lambda: self.function(*inputs))]
        graph = self.graphs[key]
        for static, tensor in zip(graph.inputs, inputs, strict=True):
            static.copy_(tensor)
        graph.replay()
        return [output.clone() for output in graph.outputs]

    def _capture(self, key: Any, inputs: Tensors) -> None:
        started = time.perf_counter()
        static = [self._static(position, tensor).copy_(tensor) for position, tensor in enumerate(inputs)]
        try:
            self.graphs[key] = _Graph(static, *self.recorder.record(lambda: self.function(*static)))
        except RuntimeError as error:
            self.failed = True
            self.graphs.clear()
            logger.warning(f"running without CUDA graphs, since a capture failed: {str(error).splitlines()[0]}")
        self.capture_seconds += time.perf_counter() - started

    def _static(self, position: int, like: Tensor) -> Tensor:
        """All graphs read an input from the same memory, which doubles when one needs more."""
        layout = torch.empty_like(like, device="meta")
        storage = self._storage.get((position, like.dtype))
        if storage is None or len(storage) < like.numel():
            storage = self._storage[position, like.dtype] = like.new_empty(2 * like.numel())
        return storage.as_strided(layout.shape, layout.stride())

"""Replays of CUDA graphs, and random numbers that follow the CUDA generator in and out of them."""

import threading

import torch

from simulated_gpu import device

# How far each kind of random call moved the generator's offset. A capture cannot ask, but its warm-up could.
_offset_steps = {}
_SMALLEST_OFFSET_STEP = 4


class _Replaying(threading.local):
    fills = None


_replaying = _Replaying()


def install():
    graph_type = torch.cuda.CUDAGraph
    real_begin, real_replay = graph_type.capture_begin, graph_type.replay

    def capture_begin(graph, *args, **kwargs):
        real_begin(graph, *args, **kwargs)
        capture = device.driver.simulated_capture_id(torch.cuda.current_stream().cuda_stream)
        graph.tape = device.tapes[capture] = device.Tape()

    def replay(graph):
        _replaying.fills = fills = []
        try:
            real_replay(graph)
        finally:
            _replaying.fills = None
        if len(fills) > 2:
            raise NotImplementedError("the simulated GPU replays graphs that draw from one generator only")
        graph.tape.seed_and_offset[:] = fills
        device.replay(graph.tape)

    graph_type.capture_begin, graph_type.replay = capture_begin, replay


def note_fill(value):
    """A replay starts by filling in the seed and the offset that its kernels will read."""
    if _replaying.fills is not None:
        _replaying.fills.append(value)


class Draw:
    """One call of a random op. Its numbers depend on the generator's seed and offset alone, as on a GPU."""

    def __init__(self, name, arguments):
        tensors = device.tensors_in(arguments)
        where = next(tensor.device for tensor in tensors if tensor.is_cuda)
        self.generator = arguments.get("generator") or torch.cuda.default_generators[where.index]
        self.kind = name, *[(tensor.shape, tensor.dtype) for tensor in tensors]
        self.tape = device.tape_of(device.current_stream(where))
        self.offset = self.tape.drawn if self.tape else self.generator.get_offset()

    def finish(self):
        """After the real kernel. Returns a function that makes a CPU generator for each run of the step."""
        offset = self.offset
        if self.tape is None:
            _offset_steps[self.kind] = self.generator.get_offset() - offset
            seed = self.generator.initial_seed()
            return lambda: _host_generator(seed, offset)
        self.tape.drawn += _offset_steps.get(self.kind, _SMALLEST_OFFSET_STEP)
        replayed = self.tape.seed_and_offset
        return lambda: _host_generator(replayed[0], replayed[1] + offset) if replayed else torch.Generator()


def _host_generator(seed, offset):
    return torch.Generator().manual_seed(hash((seed % 2**64, offset)) % 2**63)

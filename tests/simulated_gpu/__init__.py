"""A simulated GPU, on which CUDA code runs with real values and can be counted. See docs/gpu-testing.md."""

import os
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

ACTIVE = "SIMULATED_GPU_NAME" in os.environ


@dataclass
class Counts:
    """What all threads did inside a `count` block.

    Attributes:
        launches: Kernels, copies and memsets that the host launched one by one.
        replayed_launches: Those that ran inside graphs.
        replays: Graph replays.
        captures: Graphs captured.
        waits: Times that the host waited for the device.
        peak_reserved: The most bytes that torch's allocator held on the current device, graphs' pools included.
        launches_by_name: All launches, replayed or not, by torch op or kernel.
        bytes_by_name: The sizes of the tensors that each read and wrote, by the same names.
    """

    launches: int = 0
    replayed_launches: int = 0
    replays: int = 0
    captures: int = 0
    waits: int = 0
    peak_reserved: int = 0
    launches_by_name: Counter = field(default_factory=Counter, repr=False)
    bytes_by_name: Counter = field(default_factory=Counter, repr=False)

    @property
    def bytes_moved(self):
        """The bytes read and written, if each op touches each of its tensors once."""
        return self.bytes_by_name.total()


@contextmanager
def count():
    """Yields a Counts, which is filled in when the block ends."""
    import torch

    from simulated_gpu import device

    counts, before = Counts(), device.totals()
    torch.cuda.reset_peak_memory_stats()
    try:
        yield counts
    finally:
        for name, total in device.totals().items():
            setattr(counts, name, total - before[name])
        counts.peak_reserved = torch.cuda.max_memory_reserved()


@contextmanager
def interpreting(elements):
    """Within the block, fastdetr's ops get their kernels' own values if no input has more elements than this.

    Larger calls launch their kernels too, but take their values from the references, which is much quicker.
    """
    previous = os.environ.get("SIMULATED_GPU_INTERPRET", "")
    os.environ["SIMULATED_GPU_INTERPRET"] = str(elements)
    try:
        yield
    finally:
        os.environ["SIMULATED_GPU_INTERPRET"] = previous

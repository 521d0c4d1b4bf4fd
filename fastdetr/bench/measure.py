"""Times several providers of one workload in turn, so that they meet the same caches and the same noise."""

import ctypes
import gc
import random
import re
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fastdetr.bench.results import Timing, device_name, versions
from fastdetr.bench.workload import Call, Case, Workload
from fastdetr.runtime.graphs import Graphs

_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 2000


@dataclass
class Contender:
    """A provider that has been built and warmed up."""

    name: str
    call: Call
    replay: Call | None
    peak_bytes: float
    warm_up_s: float


def warm_up(case: Case, provider: str, device: torch.device) -> Contender:
    """Builds one provider, and runs it until nothing is left to compile, capture or allocate."""
    peak = _watch_memory(device)
    call = case.providers[provider]()
    started = time.perf_counter()
    # On a GPU the first call compiles, the second captures, and the third is the first replay.
    for _ in range(3 if device.type == "cuda" else 1):
        synchronised(call, device)()
    warm_up_s = time.perf_counter() - started
    call()  # an optimiser's state exists only after its first step
    peak_bytes = peak()
    replay = _as_graph(call, device) if device.type == "cuda" and case.is_one_op else None
    return Contender(provider, call, replay, peak_bytes, warm_up_s)


def measure(
    workload: Workload, case: Case, contenders: Sequence[Contender], device: torch.device, seconds: float
) -> list[Timing]:
    """Returns each contender's wall time for a whole call, launches and the wait for the device included.

    Args:
        workload: Names the rows.
        case: The one that the contenders came from.
        contenders: From `warm_up`.
        device: Where they run.
        seconds: About how long to go on for each contender.
    """
    eager = _in_turn({own.name: own.call for own in contenders}, device, seconds)
    replayed = _in_turn({own.name: own.replay for own in contenders if own.replay}, device, seconds / 4)

    def milliseconds(duration: float) -> float:
        return round(1e3 * duration / case.steps_per_call, 4)

    timings = []
    for own in contenders:
        low, median, high = statistics.quantiles(eager[own.name], method="inclusive")
        timing = Timing(
            device=device_name(device),
            op=workload.op,
            workload=workload.name,
            provider=own.name,
            median_ms=milliseconds(median),
            replay_ms=milliseconds(statistics.median(replayed[own.name])) if own.replay else None,
            spread_ms=milliseconds(high - low),
            runs=len(eager[own.name]),
            peak_mb=round(own.peak_bytes / 2**20, 1),
            warm_up_s=round(own.warm_up_s, 2),
            versions=versions(own.name.split()[0]),
        )
        timings.append(timing)
    return timings


def synchronised(call: Call, device: torch.device) -> Call:
    """Returns a call that also waits for the device."""

    def call_and_wait() -> None:
        call()
        torch.cuda.synchronize(device)

    return call_and_wait if device.type == "cuda" else call


def _in_turn(calls: dict[str, Call], device: torch.device, seconds: float) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    turns = [(name, synchronised(call, device)) for name, call in calls.items()]
    order = random.Random(0)
    deadline = time.perf_counter() + seconds * len(calls)
    for rounds in range(_MOST_ROUNDS):
        if rounds >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        if len(turns) > 2:  # or the same one would always follow the slowest, and find the caches coldest
            order.shuffle(turns)
        for name, call in turns:
            started = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - started)
    return times


def _as_graph(call: Call, device: torch.device) -> Call | None:
    """The replay of a call, or None for one that waits for the device and so cannot be captured."""
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError:
        return None
    finally:
        torch.cuda.set_sync_debug_mode(mode)

    def without_outputs() -> list[Tensor]:
        call()
        return []

    graphs = Graphs(device)
    for _ in range(3):
        graphs.run(without_outputs)
    return (lambda: graphs.run(without_outputs)) if len(graphs) else None


def _host_bytes(entry: str) -> int:
    return int(re.findall(rf"{entry}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def _watch_memory(device: torch.device) -> Callable[[], float]:
    """Returns a function that gives the peak since now, above what is in use now."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_reserved(device)  # unlike allocated memory, this includes graphs' pools
        return lambda: torch.cuda.max_memory_reserved(device) - before
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:  # only Linux can restart its record of the peak
        return lambda: float("nan")
    resident = _host_bytes("VmRSS")
    return lambda: _host_bytes("VmHWM") - resident

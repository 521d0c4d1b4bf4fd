"""What a workload is, and how one provider's run of it is timed."""

import csv
import ctypes
import dataclasses
import gc
import importlib.metadata
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from fastdetr.runtime.files import replacing

OURS = "fastdetr"
# Builds whatever a provider needs, and returns the call to time.
Provider = Callable[[], Callable[[], Any]]


@dataclass
class Case:
    providers: dict[str, Provider]  # ours, then the baseline, then any others
    check: Callable[[], Any]  # raises unless ours and the baseline agree
    inputs: dict[str, Any] = field(default_factory=dict)  # for the peers in benchmarks/
    steps_per_call: int = 1


@dataclass
class Workload:
    op: str
    name: str
    make: Callable[[torch.device], Case]
    kernels: tuple[str, ...]
    quick: bool = False
    gpu_only: bool = False

    def case(self, device: torch.device) -> Case:
        torch.manual_seed(0)
        return self.make(device)


@dataclass
class Timing:
    device: str
    op: str
    workload: str
    provider: str
    median_ms: float
    spread_ms: float  # between the quartiles
    runs: int
    peak_mb: float  # above what was in use before the provider was built
    warm_up_s: float
    versions: str


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    described = (
        re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) if sys.platform == "linux" else None
    )
    return f"{described[1] if described else platform.machine()} {torch.get_num_threads()} threads"


def versions(*packages: str) -> str:
    found = {"python": platform.python_version()}
    for package in ("torch", "triton", "scipy", *packages):
        for distribution in importlib.metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return " ".join(f"{name}={version}" for name, version in found.items())


def _host_bytes(entry: str) -> int:
    return int(re.findall(rf"{entry}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def _watch_memory(device: torch.device) -> Callable[[], float]:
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


def synchronised(call: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    def call_and_wait() -> None:
        call()
        torch.cuda.synchronize(device)

    return call_and_wait if device.type == "cuda" else call


def measure(workload: Workload, case: Case, provider: str, device: torch.device, seconds: float) -> Timing:
    """Wall time of whole calls, launches and the wait for the device included."""
    peak = _watch_memory(device)
    call = synchronised(case.providers[provider](), device)
    started = time.perf_counter()
    # On a GPU the first call compiles, the second captures, and the third is the first replay.
    for _ in range(3 if device.type == "cuda" else 1):
        call()
    warm_up = time.perf_counter() - started
    times: list[float] = []
    while len(times) < 3 or (sum(times) < seconds and len(times) < 2000):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    low, median, high = (1e3 * value / case.steps_per_call for value in statistics.quantiles(times, method="inclusive"))
    figures = round(median, 4), round(high - low, 4), len(times), round(peak() / 2**20, 1), round(warm_up, 2)
    return Timing(device_name(device), workload.op, workload.name, provider, *figures, versions(provider.split()[0]))


def record(timing: Timing, path: Path) -> None:
    """Adds a row to a CSV file, in place of any earlier one for the same thing."""
    row, identity = dataclasses.asdict(timing), ("device", "op", "workload", "provider")
    rows = list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []
    if rows and list(rows[0]) != list(row):
        raise ValueError(f"{path} is not a file of benchmark results")
    by_identity = {tuple(entry[name] for name in identity): entry for entry in [*rows, row]}
    with replacing(path) as temporary, temporary.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(row), lineterminator="\n")
        writer.writeheader()
        writer.writerows(by_identity.values())

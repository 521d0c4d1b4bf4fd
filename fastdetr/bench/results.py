"""A measurement, and the CSV file that holds them."""

import csv
import dataclasses
import importlib.metadata
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from fastdetr.runtime.files import replacing

_IDENTITY = ("device", "op", "workload", "provider")


@dataclass
class Timing:
    """One provider's figures for one workload."""

    device: str
    op: str
    workload: str
    provider: str
    median_ms: float
    replay_ms: float | None  # of the same call as a CUDA graph, where it can be one
    spread_ms: float  # between the quartiles
    runs: int
    peak_mb: float  # above what was in use before the provider was built
    warm_up_s: float
    versions: str


def device_name(device: torch.device) -> str:
    """Returns the GPU's name, or the processor's with the number of threads."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    processor = platform.machine()
    if sys.platform == "linux" and (found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())):
        processor = found[1]
    return f"{processor} {torch.get_num_threads()} threads"


def versions(*packages: str) -> str:
    """Returns the versions of Python, torch, Triton, SciPy and any of these packages that are installed."""
    found = {"python": platform.python_version()}
    for package in ("torch", "triton", "scipy", *packages):
        for distribution in importlib.metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return " ".join(f"{name}={version}" for name, version in found.items())


def record(timing: Timing, path: Path) -> None:
    """Adds a row to a CSV file, in place of any earlier one for the same thing."""
    row = dataclasses.asdict(timing)
    rows = list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []
    if rows and not set(_IDENTITY) <= rows[0].keys() <= row.keys():
        raise ValueError(f"{path} is not a file of benchmark results")
    by_identity = {tuple(entry[name] for name in _IDENTITY): entry for entry in [*rows, row]}
    with replacing(path) as temporary, temporary.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(row), lineterminator="\n")
        writer.writeheader()
        writer.writerows(by_identity.values())

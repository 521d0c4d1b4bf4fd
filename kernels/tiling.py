"""Tile sizes, from tilings.json rather than from autotuning, so that no call ever waits for a search.

Its "default" table fits every supported card. `benchmarks/tune.py` adds a table per architecture.
"""

import functools
import json
from pathlib import Path

import torch

INTERPRETER_MULTIPROCESSORS = 8


@functools.cache
def tables() -> dict[str, dict[str, dict[str, int]]]:
    """Every tiling, by architecture and then by name."""
    return json.loads(Path(__file__).with_name("tilings.json").read_text())


@functools.cache
def architecture(device: torch.device) -> str:
    """The name of the device's table, such as "sm_90"."""
    if device.type != "cuda":
        return "default"
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}"


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """How many programs it takes to give each part of the device one."""
    if device.type != "cuda":
        return INTERPRETER_MULTIPROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


def tiling(name: str, device: torch.device) -> dict[str, int]:
    """Block sizes and launch options, as keyword arguments for the kernel."""
    return tables().get(architecture(device), {}).get(name) or tables()["default"][name]

"""Tile sizes, from tilings.json rather than from autotuning, so that no call ever waits for a search.

Its "default" table fits every supported card. `benchmarks/tune.py` adds a table per architecture.
"""

import functools
import json
from pathlib import Path

import torch

_INTERPRETER_MULTIPROCESSORS = 8


@functools.cache
def tables() -> dict[str, dict[str, dict[str, int]]]:
    return json.loads(Path(__file__).with_name("tilings.json").read_text())


@functools.cache
def architecture(device: torch.device) -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device)) if device.type == "cuda" else "default"


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETER_MULTIPROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


def tiling(name: str, device: torch.device) -> dict[str, int]:
    """Block sizes and launch options, as keyword arguments for the kernel."""
    return tables().get(architecture(device), {}).get(name) or tables()["default"][name]

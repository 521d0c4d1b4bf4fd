"""The processes that torchrun started, or this one alone."""

import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from fastdetr.runtime.devices import pick_device


class Ranks:
    def __init__(self, device: str | None, url: str = "env://") -> None:
        self.device = pick_device(device)
        launched = int(os.environ.get("WORLD_SIZE", "1")) > 1
        if launched and self.device.type == "cuda":
            self.device = pick_device(f"cuda:{os.environ['LOCAL_RANK']}")
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if launched and not dist.is_initialized():
            place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo", url, **place)  # type: ignore[arg-type]
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        # Numbers that the hosts know travel between the hosts, and never wait for a GPU.
        self.host_group: Any = dist.new_group(backend="gloo") if self.count > 1 else None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def add_up(self, values: Sequence[float]) -> list[float]:
        if self.host_group is None:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(total, group=self.host_group)
        return total.tolist()

    def wait(self) -> None:
        self.add_up([0])

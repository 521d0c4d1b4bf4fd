"""The processes that torchrun started, or this one alone."""

import os
from collections.abc import Sequence
from typing import cast

import torch
import torch.distributed as dist

from fastdetr.runtime.devices import pick_device


class Ranks:
    """This process's `rank` among `count`, and its `device`. Under a launcher it joins the process group at `url`."""

    def __init__(self, device: str | None, url: str = "env://") -> None:
        self.device = pick_device(device)
        world_size = int(os.environ.get("WORLD_SIZE", "1"))
        on_gpu = self.device.type == "cuda"
        if world_size > 1 and on_gpu:
            self.device = pick_device(f"cuda:{os.environ['LOCAL_RANK']}")
        if on_gpu:
            torch.cuda.set_device(self.device)
        if world_size > 1 and not dist.is_initialized():
            backend = "nccl" if on_gpu else "gloo"
            dist.init_process_group(backend, url, rank=int(os.environ["RANK"]), world_size=world_size)

        has_joined = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if has_joined else 0
        self.count = dist.get_world_size() if has_joined else 1
        # Numbers that the hosts know travel between the hosts, and never wait for a GPU.
        self.host_group: dist.ProcessGroup | None = None
        if self.count > 1:
            self.host_group = cast(dist.ProcessGroup, dist.new_group(backend="gloo"))

    @property
    def is_first(self) -> bool:
        """Whether this is the rank that writes the files."""
        return self.rank == 0

    def add_up(self, values: Sequence[float]) -> list[float]:
        """Returns each value's sum over all ranks, which must all call."""
        if self.host_group is None:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(total, group=self.host_group)
        return total.tolist()

    def copy_from_first(self, tensors: Sequence[torch.Tensor]) -> None:
        """Gives tensors on the device the first rank's values. All ranks must call."""
        if self.count > 1:
            for tensor in tensors:
                dist.broadcast(tensor, 0)

    def wait(self) -> None:
        """Returns once all ranks have called."""
        self.add_up([0])

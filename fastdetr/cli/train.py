"""`fastdetr train`."""

import torch.distributed as dist

from fastdetr.training.config import TrainConfig
from fastdetr.training.trainer import Trainer


def run(config: TrainConfig) -> None:
    """Trains, or only evaluates, and then leaves the process group if a launcher made one."""
    Trainer(config).fit()
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()

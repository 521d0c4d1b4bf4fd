"""One epoch of optimiser steps."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator

import torch
from torch import nn

from fastdetr.data.batching import bucket_grid
from fastdetr.data.loader import Samples, load
from fastdetr.runtime.log import progress
from fastdetr.structures.batch import Batch
from fastdetr.training.checkpoint import Position
from fastdetr.training.config import ResolvedConfig
from fastdetr.training.logs import Logs
from fastdetr.training.objective import GraphedObjective, Objective
from fastdetr.training.optimization import Optimization
from fastdetr.training.ranks import Ranks
from fastdetr.training.signals import Signals
from fastdetr.training.tally import Tally

_MOST_WORKERS = 8


class Loop:
    """Feeds `samples` to the objective and steps the optimiser, in lockstep with the other ranks."""

    def __init__(self, config: ResolvedConfig, objective: Objective, samples: Samples, ranks: Ranks) -> None:
        self.config = config
        self.objective = objective
        self.samples = samples
        self.ranks = ranks
        self.images_per_step = config.batch_size * config.accumulation_steps * ranks.count
        self.steps_per_epoch = max(1, len(samples.split) // self.images_per_step)
        self.optimization = Optimization(objective.model, config, self.steps_per_epoch, objective.dtype)
        self.grid = bucket_grid(objective.model.config.short_side)
        self.on_gpu = ranks.device.type == "cuda"
        self.workers = _default_workers(self.on_gpu) if config.num_workers is None else config.num_workers

        self.saved_at = time.monotonic()
        self.module: nn.Module = objective
        if config.cuda_graphs and not config.activation_checkpointing and objective.can_be_captured(ranks.device):
            self.module = GraphedObjective(objective)
            samples.graph_grid = self.grid
        if ranks.count > 1:
            self.module = nn.parallel.DistributedDataParallel(
                self.module,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=objective.model.may_leave_parameters_unused,
            )

    @property
    def loss_weights(self) -> dict[str, float]:
        """The weight of each loss term. It is empty for a model that adds its losses up itself."""
        return getattr(self.objective.criterion, "weight_dict", {})

    def step_number(self, position: Position) -> int:
        """Returns how many steps the run has taken."""
        return position.epoch * self.steps_per_epoch + position.step_in_epoch

    def rate(self, position: Position) -> float:
        """Returns the main learning rate of the step just taken."""
        return self.config.lr * self.optimization.rate_factor(self.step_number(position) - 1)

    def run_epoch(self, position: Position, signals: Signals, logs: Logs | None) -> Iterator[bool]:
        """Takes the rest of an epoch's steps, and advances `position`.

        It yields when a checkpoint is due: True if the run should then stop. All ranks yield together.
        """
        config = self.config
        tally = Tally(position, self.ranks, self._image_name, self.optimization.total_steps)
        loader = load(self.samples, position.epoch, self._own_batches(position), self.workers, pin=self.on_gpu)
        bar = progress(
            None,
            f"epoch {position.epoch + 1}/{config.epochs}",
            self.steps_per_epoch * self.images_per_step,
            initial=position.step_in_epoch * self.images_per_step,
            unit="img",
            leave=False,
        )
        self.objective.train()
        with contextlib.closing(loader), bar:
            while batches := list(itertools.islice(loader, config.accumulation_steps)):
                own_boxes = sum(sum(batch.counts) for batch in batches)
                save_is_due = time.monotonic() - self.saved_at > 60 * config.checkpoint_minutes
                boxes, stopping, saving = self.ranks.add_up([own_boxes, bool(signals.received), save_is_due])
                mean_boxes = max(1, boxes / (len(batches) * self.ranks.count))
                self._step(batches, mean_boxes, self.step_number(position), tally)
                position.step_in_epoch += 1
                bar.update(self.images_per_step)

                is_last_step = position.step_in_epoch == self.steps_per_epoch
                if stopping or saving or is_last_step or position.step_in_epoch % config.log_every == 0:
                    means = tally.collect(self.objective.names)
                    if means and logs:
                        bar.set_postfix(loss=f"{means['loss']:.3f}", refresh=False)
                        values = {"epoch": position.epoch, "lr": self.rate(position), **means}
                        logs.step(self.step_number(position), values)
                if stopping or saving:
                    yield bool(stopping)

    def _image_name(self, index: int) -> str:
        return self.samples.split.record(index).path

    def _own_batches(self, position: Position) -> list[list[int]]:
        """This rank's share of each step that is left in the epoch."""
        size = self.config.batch_size
        grid = self.grid if self.config.group_by_size else None
        steps = self.samples.steps(position.epoch, self.images_per_step, grid)
        starts = range(self.ranks.rank * size, self.images_per_step, self.ranks.count * size)
        return [images[start : start + size] for images in steps[position.step_in_epoch :] for start in starts]

    def _step(self, batches: list[Batch], mean_boxes: float, step: int, tally: Tally) -> None:
        # Seeding each step is all the random state there is to restore.
        torch.manual_seed(hash((self.config.seed, step, self.ranks.rank)) % 2**63)
        num_boxes = torch.full((), mean_boxes, dtype=torch.float32, device=self.ranks.device)
        logged = []
        for batch in batches:
            with self._sharing_gradients(batch is batches[-1]):
                loss, values = self.module(batch.to(self.ranks.device), num_boxes)
                loss.backward(self.optimization.loss_scale / len(batches))
            logged.append(values)
        skipped = self.optimization.step(step)
        images = [index for batch in batches for index in batch.indices]
        tally.add(torch.stack(logged).mean(0), skipped, images)

    def _sharing_gradients(self, shares: bool) -> contextlib.AbstractContextManager[None]:
        if isinstance(self.module, nn.parallel.DistributedDataParallel) and not shares:
            return self.module.no_sync()
        return contextlib.nullcontext()


def _default_workers(on_gpu: bool) -> int:
    """On a CPU the model needs all the cores."""
    if not on_gpu:
        return 0
    cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return min(_MOST_WORKERS, max(0, cores - 1))

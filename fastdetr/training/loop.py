"""One epoch of optimiser steps."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fastdetr.data.batching import bucket_grid
from fastdetr.data.loader import Samples, load
from fastdetr.runtime.graphs import CudaRecorder
from fastdetr.runtime.log import progress
from fastdetr.structures.batch import Batch
from fastdetr.training.objective import GraphedObjective, Objective
from fastdetr.training.optimization import Optimization
from fastdetr.training.ranks import Ranks
from fastdetr.training.tally import Position, Tally

_MOST_WORKERS = 8


class Loop:
    def __init__(self, config: Any, objective: Objective, samples: Samples, ranks: Ranks) -> None:
        self.config, self.objective, self.samples, self.ranks = config, objective, samples, ranks
        self.images_per_step = config.batch_size * config.accumulation_steps * ranks.count
        self.steps_per_epoch = max(1, len(samples.split) // self.images_per_step)
        self.optimization = Optimization(objective.model, config, self.steps_per_epoch, objective.dtype)
        self.grid, self.on_gpu = bucket_grid(objective.model.config.short_side), ranks.device.type == "cuda"
        spare_cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1
        self.workers = (
            config.num_workers
            if config.num_workers is not None
            else min(_MOST_WORKERS, max(0, spare_cores)) * self.on_gpu
        )

        self.saved_at = time.monotonic()
        self.module: Any = objective
        # fp16 needs its loss scaled before the backward pass, which a graph has already run.
        capturable = (
            objective.model.replayable and objective.dtype != torch.float16 and not config.activation_checkpointing
        )
        if self.on_gpu and config.cuda_graphs and capturable:
            self.module, samples.graph_grid = GraphedObjective(objective, CudaRecorder(ranks.device)), self.grid
        if ranks.count > 1:
            self.module = nn.parallel.DistributedDataParallel(
                self.module, broadcast_buffers=False, gradient_as_bucket_view=True
            )

    def step_number(self, position: Position) -> int:
        return position.epoch * self.steps_per_epoch + position.step_in_epoch

    def run_epoch(self, position: Position, signals: list[int], logs: Any) -> Iterator[bool]:
        """Yields when a checkpoint is due: True if the run should then stop. All ranks yield together."""
        config, size = self.config, self.config.batch_size
        steps = self.samples.steps(position.epoch, self.images_per_step, self.grid if config.group_by_size else None)
        starts = range(self.ranks.rank * size, self.images_per_step, self.ranks.count * size)
        own = [images[start : start + size] for images in steps[position.step_in_epoch :] for start in starts]
        tally = Tally(
            position, self.ranks, lambda index: self.samples.split.record(index).path, self.optimization.total_steps
        )
        title, done = f"epoch {position.epoch + 1}/{config.epochs}", position.step_in_epoch * self.images_per_step
        self.objective.train()
        with (
            contextlib.closing(load(self.samples, position.epoch, own, self.workers, self.on_gpu)) as loader,
            progress(None, title, len(steps) * self.images_per_step, initial=done, unit="img", leave=False) as bar,
        ):
            while batches := list(itertools.islice(loader, config.accumulation_steps)):
                save_is_due = time.monotonic() - self.saved_at > 60 * config.checkpoint_minutes
                boxes, stopping, saving = self.ranks.add_up(
                    [sum(sum(batch.counts) for batch in batches), bool(signals), save_is_due]
                )
                self._step(
                    batches, max(1, boxes / (len(batches) * self.ranks.count)), self.step_number(position), tally
                )
                position.step_in_epoch += 1
                bar.update(self.images_per_step)
                if (
                    stopping
                    or saving
                    or position.step_in_epoch == len(steps)
                    or position.step_in_epoch % config.log_every == 0
                ):
                    means = tally.collect(self.objective.names)
                    if means and logs:
                        bar.set_postfix(loss=f"{means['loss']:.3f}", refresh=False)
                        logs.step(
                            {
                                "step": self.step_number(position),
                                "epoch": position.epoch,
                                "lr": self.rate(position),
                                **means,
                            }
                        )
                if stopping or saving:
                    yield bool(stopping)

    def rate(self, position: Position) -> float:
        """Of the step just taken."""
        return self.config.lr * self.optimization.rate_factor(self.step_number(position) - 1)

    def _step(self, batches: list[Batch], mean_boxes: float, step: int, tally: Tally) -> None:
        # Seeding each step is all the random state there is to restore.
        torch.manual_seed(hash((self.config.seed, step, self.ranks.rank)) % 2**63)
        num_boxes = torch.full((), mean_boxes, dtype=torch.float32, device=self.ranks.device)
        logged = []
        for batch in batches:
            shares_gradients = batch is batches[-1] or self.ranks.count == 1
            with contextlib.nullcontext() if shares_gradients else self.module.no_sync():
                loss, values = self.module(batch.to(self.ranks.device), num_boxes)
                loss.backward(self.optimization.loss_scale / len(batches))
            logged.append(values)
        tally.add(
            torch.stack(logged).mean(0),
            self.optimization.step(step),
            [index for batch in batches for index in batch.indices],
        )

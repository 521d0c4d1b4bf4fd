"""A run's losses, which stay on the device until it is time to log."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastdetr.data.summary import some_names
from fastdetr.runtime.log import logger
from fastdetr.training.checkpoint import Position
from fastdetr.training.ranks import Ranks

MOST_SKIPS_IN_A_ROW = 20


class _Step(NamedTuple):
    values: Tensor  # those to log, and then 1 if the step was skipped
    images: list[int]


class Tally:
    """Adds the steps' losses to `position`, and stops a run whose steps keep being skipped."""

    def __init__(self, position: Position, ranks: Ranks, name_of: Callable[[int], str], total_steps: int) -> None:
        self.position = position
        self.ranks = ranks
        self.name_of = name_of
        self.most_skips = min(MOST_SKIPS_IN_A_ROW, total_steps)
        self._pending: list[_Step] = []

    def add(self, logged: Tensor, skipped: Tensor, images: list[int]) -> None:
        """Takes one step's values [N], whether it was skipped, and the indices of its images."""
        self._pending.append(_Step(torch.cat([logged, skipped[None]]), images))

    def collect(self, names: Sequence[str]) -> dict[str, float]:
        """Returns the means since the last call, over all ranks. This waits for the device."""
        steps = self._pending
        self._pending = []
        if not steps:
            return {}
        rows = torch.stack([step.values for step in steps]).cpu().double()
        values = rows[:, :-1]
        skipped = rows[:, -1] != 0
        for step, was_skipped, loss in zip(steps, skipped.tolist(), values[:, 0], strict=True):
            self._count_skip(was_skipped, step.images, is_cause=not loss.isfinite())

        good = values[~skipped]
        if len(good) == 0:
            return {}
        totals = self.ranks.add_up(good.sum(0).tolist())
        sums = {name: total / self.ranks.count for name, total in zip(names, totals, strict=True)}
        self.position.sums = {name: self.position.sums.get(name, 0) + total for name, total in sums.items()}
        self.position.counted_steps += len(good)
        return {name: total / len(good) for name, total in sums.items()}

    def _count_skip(self, was_skipped: bool, images: list[int], is_cause: bool) -> None:
        if not was_skipped:
            self.position.skips_in_a_row = 0
            return
        self.position.skips_in_a_row += 1
        if self.ranks.is_first or is_cause:
            names = some_names(map(self.name_of, images), most=16)
            logger.warning(f"skipped a step with a non-finite loss or gradient, on {names}")
        if self.position.skips_in_a_row >= self.most_skips:
            raise FloatingPointError(
                f"{self.most_skips} steps in a row had a non-finite loss or gradient; check those images, or lower lr"
            )

"""A run's position, and its losses, which stay on the device until it is time to log."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastdetr.data.split import some_names
from fastdetr.runtime.log import logger
from fastdetr.training.ranks import Ranks

MOST_SKIPS_IN_A_ROW = 20


@dataclass
class Position:
    """Stored in checkpoints."""

    epoch: int = 0
    step_in_epoch: int = 0
    images_per_step: int = 0
    best: float | None = None
    skips_in_a_row: int = 0
    # Over this epoch's steps that were not skipped.
    sums: dict[str, float] = field(default_factory=dict)
    counted_steps: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)

    def means(self) -> dict[str, float]:
        return {name: total / self.counted_steps for name, total in self.sums.items()}

    def next_epoch(self) -> None:
        self.epoch, self.step_in_epoch, self.sums, self.counted_steps = self.epoch + 1, 0, {}, 0


class Tally:
    def __init__(self, position: Position, ranks: Ranks, name_of: Callable[[int], str], total_steps: int) -> None:
        self.position, self.ranks, self.name_of = position, ranks, name_of
        self.most_skips = min(MOST_SKIPS_IN_A_ROW, total_steps)
        self._pending: list[tuple[Tensor, list[int]]] = []

    def add(self, logged: Tensor, skipped: Tensor, images: list[int]) -> None:
        self._pending.append((torch.cat([logged, skipped[None]]), images))

    def collect(self, names: Sequence[str]) -> dict[str, float]:
        """The means since the last call, over all ranks. This waits for the device."""
        if not self._pending:
            return {}
        pending, self._pending, position = self._pending, [], self.position
        rows = torch.stack([row for row, _ in pending]).cpu().double()
        for row, (_, images) in zip(rows, pending, strict=True):
            position.skips_in_a_row = position.skips_in_a_row + 1 if row[-1] else 0
            if row[-1] and (self.ranks.is_first or not row[0].isfinite()):
                logger.warning(
                    f"skipped a step with a non-finite loss or gradient, on {some_names(map(self.name_of, images), 16)}"
                )
            if position.skips_in_a_row >= self.most_skips:
                raise FloatingPointError(
                    f"{self.most_skips} steps in a row had a non-finite loss or gradient; "
                    "check those images, or lower lr"
                )
        good = rows[rows[:, -1] == 0, :-1]
        if len(good) == 0:
            return {}
        sums = {
            name: total / self.ranks.count
            for name, total in zip(names, self.ranks.add_up(good.sum(0).tolist()), strict=True)
        }
        position.sums = {name: position.sums.get(name, 0) + total for name, total in sums.items()}
        position.counted_steps += len(good)
        return {name: total / len(good) for name, total in sums.items()}

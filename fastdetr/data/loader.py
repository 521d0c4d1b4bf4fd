"""Training batches. What each holds follows from (seed, epoch) alone, so a run can resume at any step."""

import random
import signal
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors

from fastdetr.config import Size
from fastdetr.data.augmentation import (
    Augmentation,
    Plan,
    apply_to_boxes,
    apply_to_lines,
    apply_to_pixels,
    apply_to_proposals,
)
from fastdetr.data.batching import by_size, collate
from fastdetr.data.images import as_pixels
from fastdetr.data.proposals import proposals_for
from fastdetr.data.split import Split
from fastdetr.structures.batch import Batch


@dataclass
class Samples(Dataset):
    split: Split
    label_of_class: Tensor  # the model's label for each of the split's classes, or -1
    augmentation: Augmentation
    seed: int = 0
    masks: bool = False
    proposals: bool = False
    # A user's own, in the style of transforms.v2. They run before the resize.
    transforms: Callable[..., Any] | None = None
    graph_grid: int | None = None

    def plan(self, epoch: int, index: int, size: Size) -> Plan:
        return self.augmentation.plan(size, random.Random(self._seed(epoch, index)))

    def steps(self, epoch: int, images_per_step: int, grid: int | None) -> list[list[int]]:
        """The images of each step, grouped by augmented size unless `grid` is None. As in the original,
        a random remainder is left out; a dataset smaller than one step repeats."""
        rng = np.random.default_rng([self.seed, epoch])
        order = np.resize(
            rng.permutation(len(self.split)), max(1, len(self.split) // images_per_step) * images_per_step
        )
        if grid is not None:
            order = order[
                by_size([self.plan(epoch, index, self.split.size(index)).size for index in order.tolist()], grid)
            ]
        return rng.permutation(order.reshape(-1, images_per_step)).tolist()

    def __getitem__(self, request: tuple[int, Sequence[int]]) -> Batch | Exception:
        epoch, indices = request
        try:
            images, targets = zip(*(self._sample(epoch, index) for index in indices), strict=True)
        except (OSError, ValueError, ImportError) as error:
            return error  # raised in a worker, it would come back wrapped in a traceback
        sizes = [self.split.size(index) for index in indices]
        fixed_size = self.augmentation.config.fixed_input_size
        return collate(images, targets, sizes, list(indices), self.graph_grid, fixed_size)

    def _seed(self, epoch: int, index: int) -> int:
        return hash((self.seed, epoch, index)) % 2**63

    def _sample(self, epoch: int, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        key = self.split.key
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seed(epoch, index))
            image, target = self.split.sample(index, self.masks)
            if self.transforms is not None:
                image, target = _transformed(self.transforms, image, target)
            plan = self.plan(epoch, index, (image.shape[1], image.shape[2]))
            pixels = apply_to_pixels(image, plan)
        labels = self.label_of_class[target["labels"]]
        known = labels >= 0
        coords, kept = (apply_to_boxes if key == "boxes" else apply_to_lines)(target[key][known], plan)
        result = {"labels": labels[known][kept], key: coords}
        if self.masks:
            result["masks"] = apply_to_pixels(target["masks"][known][kept], plan)
        if self.proposals:
            result["proposals"] = apply_to_proposals(proposals_for(image), plan)
        return pixels, result


def _transformed(
    transforms: Callable[..., Any], image: Tensor, target: dict[str, Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    canvas = image.shape[1], image.shape[2]
    wrappers: dict[str, Callable[[Tensor], Tensor]] = {
        "boxes": lambda boxes: tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=canvas),
        "lines": lambda lines: tv_tensors.KeyPoints(lines.view(-1, 2, 2), canvas_size=canvas),
        "masks": lambda masks: tv_tensors.Mask(masks.to(torch.uint8)),
    }
    image, changed = transforms(
        tv_tensors.Image(image), {name: wrappers.get(name, torch.clone)(values) for name, values in target.items()}
    )
    return as_pixels(image), {
        name: changed[name].as_subclass(Tensor).to(values.dtype) for name, values in target.items()
    }


def _leave_signals_to_the_trainer(worker: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def load(
    samples: Samples, epoch: int, batches: list[list[int]], workers: int, pin: bool
) -> Generator[Batch, None, None]:
    """Close the generator to stop its workers."""
    loader = DataLoader(
        samples,
        batch_size=None,
        sampler=[(epoch, indices) for indices in batches],
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=_leave_signals_to_the_trainer,
        generator=torch.Generator(),  # or it draws from the one that dropout uses
    )
    iterator: Any = iter(loader)
    try:
        for batch in iterator:
            if isinstance(batch, Exception):
                raise batch
            yield batch
    finally:
        if workers:
            iterator._shutdown_workers()

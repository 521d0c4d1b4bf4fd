"""Training batches. What each holds follows from (seed, epoch) alone, so a run can resume at any step."""

import random
import signal
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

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

Target = dict[str, Tensor]
Transforms = Callable[[Tensor, Target], tuple[object, Target]]


@dataclass
class Samples(Dataset):
    """A Dataset whose items are whole batches, asked for as (epoch, the images' indices)."""

    split: Split
    label_of_class: Tensor  # the model's label for each of the split's classes, or -1
    augmentation: Augmentation
    seed: int = 0
    masks: bool = False
    proposals: bool = False
    transforms: Transforms | None = None  # a user's own, in the style of transforms.v2; they run before the resize
    graph_grid: int | None = None
    zooming_epochs: int = 0  # for how many epochs an augmentation that zooms does so

    def plan(self, epoch: int, index: int, size: Size) -> Plan:
        """Returns an image's augmentation in one epoch."""
        return self.augmentation.plan(size, random.Random(self._seed(epoch, index)))

    def steps(self, epoch: int, images_per_step: int, grid: int | None) -> list[list[int]]:
        """Returns the images of each step, grouped by their augmented size unless `grid` is None.

        As in the original, a random remainder is left out. A dataset that is smaller than one step repeats.
        """
        rng = np.random.default_rng([self.seed, epoch])
        steps = max(1, len(self.split) // images_per_step)
        order = np.resize(rng.permutation(len(self.split)), steps * images_per_step)
        if grid is not None:
            sizes = [self.plan(epoch, index, self.split.size(index)).size for index in order.tolist()]
            order = order[by_size(sizes, grid)]
        return rng.permutation(order.reshape(steps, images_per_step)).tolist()

    def __getitem__(self, request: tuple[int, Sequence[int]]) -> Batch | Exception:
        epoch, indices = request
        try:
            images, targets = zip(*(self._sample(epoch, index) for index in indices), strict=True)
        except (OSError, ValueError, ImportError) as error:
            return error  # raised in a worker, it would come back wrapped in a traceback
        return collate(
            images,
            targets,
            original_sizes=[self.split.size(index) for index in indices],
            indices=list(indices),
            grid=self.graph_grid,
            fixed_size=self.augmentation.config.fixed_input_size,
        )

    def _seed(self, epoch: int, index: int) -> int:
        return hash((self.seed, epoch, index)) % 2**63

    def _sample(self, epoch: int, index: int) -> tuple[Tensor, Target]:
        key = self.split.key
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seed(epoch, index))
            image, target = self.split.sample(index, self.masks)
            if self.transforms is not None:
                image, target = _transformed(self.transforms, image, target)
            if self.augmentation.zooms and epoch < self.zooming_epochs:
                image, target = _transformed(self.augmentation.zoom, image, target)
            plan = self.plan(epoch, index, (image.shape[1], image.shape[2]))
            pixels = apply_to_pixels(image, plan)
        labels = self.label_of_class[target["labels"]]
        known = labels >= 0
        apply_to_coords = apply_to_boxes if key == "boxes" else apply_to_lines
        coords, kept = apply_to_coords(target[key][known], plan)
        result = {"labels": labels[known][kept], key: coords}
        if self.masks:
            result["masks"] = apply_to_pixels(target["masks"][known][kept], plan)
        if self.proposals:
            result["proposals"] = apply_to_proposals(proposals_for(image), plan)
        return pixels, result


def _transformed(transforms: Transforms, image: Tensor, target: Target) -> tuple[Tensor, Target]:
    canvas = image.shape[1], image.shape[2]
    wrapped = {"labels": target["labels"].clone()}
    if "boxes" in target:
        wrapped["boxes"] = tv_tensors.BoundingBoxes(target["boxes"], format="XYXY", canvas_size=canvas)
    if "lines" in target:
        wrapped["lines"] = tv_tensors.KeyPoints(target["lines"].view(-1, 2, 2), canvas_size=canvas)
    if "masks" in target:
        wrapped["masks"] = tv_tensors.Mask(target["masks"].to(torch.uint8))
    new_image, changed = transforms(tv_tensors.Image(image), wrapped)
    new_target = {name: changed[name].as_subclass(Tensor).to(values.dtype) for name, values in target.items()}
    return as_pixels(new_image), new_target


def _leave_signals_to_the_trainer(worker: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def load(
    samples: Samples, epoch: int, batches: list[list[int]], workers: int, pin: bool
) -> Generator[Batch, None, None]:
    """Yields a Batch for each list of indices in `batches`. Close the generator to stop its workers."""
    loader = DataLoader(
        samples,
        batch_size=None,
        sampler=[(epoch, indices) for indices in batches],
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=_leave_signals_to_the_trainer,
        generator=torch.Generator(),  # or it draws from the one that dropout uses
    )
    iterator = iter(loader)
    try:
        for batch in iterator:
            if isinstance(batch, Exception):
                raise batch
            yield batch
    finally:
        # Otherwise they stop when the iterator is freed, which a traceback can put off. There is no public way.
        if shut_down := getattr(iterator, "_shutdown_workers", None):
            shut_down()

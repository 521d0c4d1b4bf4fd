"""Images to batches for inference: prepared as the model's config says, and decoded ahead on threads."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastdetr.config import Size
from fastdetr.data.augmentation import apply_to_pixels, apply_to_proposals, plan_for
from fastdetr.data.batching import by_size, collate
from fastdetr.data.proposals import proposals_for
from fastdetr.data.sizing import prepared_size
from fastdetr.inference.inputs import ImageSource
from fastdetr.models.detector import Detector
from fastdetr.structures.batch import Batch

# Takes the index of an image that cannot be read or prepared, and the error.
ErrorHandler = Callable[[int, Exception], None]
_BATCHES_AHEAD = 2
_MOST_DECODERS = 8


class _Prepared(NamedTuple):
    position: int
    pixels: Tensor
    extras: dict[str, Tensor]
    original_size: Size


@dataclass
class Feeder:
    """Makes one source's batches on the host, pinned if `device` is a GPU.

    With a `grid`, padded sizes are multiples of it. With `on_error`, a bad image is passed to it and left out.
    """

    source: ImageSource
    model: Detector
    device: torch.device
    grid: int | None = None
    on_error: ErrorHandler | None = None

    def batches(self, indices: Sequence[int], batch_size: int) -> Iterator[Batch]:
        """Yields these images in order of size. While the caller works on one batch, threads decode the next."""
        groups = self._groups(indices, batch_size)
        if len(indices) == 1:
            loaded = (self._collate([self._prepare(index)]) for (index,) in groups)
            yield from filter(None, loaded)
            return
        decoders = 1 if self.device.type == "cpu" else min(_MOST_DECODERS, os.cpu_count() or 1)
        with ThreadPoolExecutor(decoders) as decoding, ThreadPoolExecutor(1) as collating:

            def load(group: list[int]) -> Batch | None:
                return self._collate(list(decoding.map(self._prepare, group)))

            submitted = (collating.submit(load, group) for group in groups)
            ahead: deque[Future[Batch | None]] = deque(itertools.islice(submitted, _BATCHES_AHEAD))
            while ahead:
                ahead.extend(itertools.islice(submitted, 1))
                batch = ahead.popleft().result()
                if batch is not None:
                    yield batch

    def _groups(self, indices: Sequence[int], batch_size: int) -> list[list[int]]:
        sized: list[tuple[int, Size]] = []
        for index in indices:
            with self._handling_errors(index):
                sized.append((index, prepared_size(self.source.size(index), self.model.config)))

        groups: list[list[int]] = []
        previous_size = None
        for position in by_size([size for _, size in sized], self.grid or 1):
            index, size = sized[position]
            # Where padding would change the results, only images of one size share a batch.
            may_join = self.model.ignores_padding or size == previous_size
            if groups and len(groups[-1]) < batch_size and may_join:
                groups[-1].append(index)
            else:
                groups.append([index])
            previous_size = size
        return groups

    def _prepare(self, index: int) -> _Prepared | None:
        with self._handling_errors(index):
            image = self.source.image(index)
            size = image.shape[1], image.shape[2]
            plan = plan_for(size, self.model.config)
            extras = {}
            if self.model.needs_proposals:
                extras["proposals"] = apply_to_proposals(proposals_for(image), plan)
            return _Prepared(index, apply_to_pixels(image, plan), extras, size)
        return None

    def _collate(self, attempts: Sequence[_Prepared | None]) -> Batch | None:
        images = [image for image in attempts if image is not None]
        if not images:
            return None
        batch = collate(
            [image.pixels for image in images],
            [image.extras for image in images],
            original_sizes=[image.original_size for image in images],
            indices=[image.position for image in images],
            grid=self.grid,
            fixed_size=self.model.config.fixed_input_size,
        )
        if self.device.type != "cuda":
            return batch
        with torch.cuda.device(self.device):
            return batch.pin_memory()

    @contextmanager
    def _handling_errors(self, index: int) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            if self.on_error is None:
                raise
            self.on_error(index, error)

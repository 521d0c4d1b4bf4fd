import copy
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from fastdetr.data.augmentation import Plan, apply_to_pixels, apply_to_proposals, resized
from fastdetr.data.batching import bucket_grid, by_size, collate
from fastdetr.data.proposals import proposals_for
from fastdetr.inference.attention_maps import attention_maps, recording_attention
from fastdetr.inference.inputs import ImageSource, Inputs
from fastdetr.models.detector import Detector
from fastdetr.models.segmentation import PANOPTIC_THRESHOLD
from fastdetr.runtime.devices import autocast, pick_device, pick_dtype
from fastdetr.runtime.graphs import CudaRecorder, Graphed
from fastdetr.structures.batch import Batch
from fastdetr.weights.pretrained import from_pretrained

Result = dict[str, Any]
_GPU_BATCH_SIZE, _BATCHES_AHEAD, _MOST_DECODERS = 16, 2, 8


class Predictor:
    """Images in, detections out. It owns a copy of the model, with its weights folded and cast once.

    `source` is a model or anything `from_pretrained` takes, with its `overrides`. `threshold`
    defaults to 0.5, and to 0.85 for a panoptic model.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Detector,
        *,
        threshold: float | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
        cuda_graphs: bool = True,
        **overrides: Any,
    ) -> None:
        if (batch_size is not None and batch_size < 1) or (threshold is not None and not 0 <= threshold <= 1):
            raise ValueError(
                f"batch_size must be at least 1 and threshold within [0, 1], got {batch_size} and {threshold}"
            )
        if isinstance(source, Detector) and overrides:
            raise ValueError(f"{', '.join(overrides)} can be given with weights to load, not with a model")
        self.device = pick_device(device)
        self.dtype = pick_dtype(precision, self.device, training=False)
        self.model = copy.deepcopy(source) if isinstance(source, Detector) else from_pretrained(source, **overrides)
        self.model.to(self.device, torch.float32).fix_for_inference(self.dtype)
        self.config = self.model.live_config()
        self.threshold = (
            threshold if threshold is not None else 0.5 if self.config.stuff_classes is None else PANOPTIC_THRESHOLD
        )
        on_gpu = self.device.type == "cuda"
        self.batch_size = batch_size or (_GPU_BATCH_SIZE if on_gpu and self.model.ignores_padding else 1)
        self.graphed = (
            Graphed(self._infer_tensors, CudaRecorder(self.device))
            if on_gpu and cuda_graphs and self.model.replayable
            else None
        )
        self._output_names: list[str] = []

    def __call__(self, images: Any) -> list[Result]:
        """For paths, PIL images, uint8 tensors [3, H, W] or arrays [H, W, 3]; one, or many.

        Per image, by falling score: `scores`, `labels` (the dataset's own ids), `names`, and `boxes`
        (x1, y1, x2, y2) or `lines` in pixels; with a mask head, also boolean `masks`.
        """
        results = dict(self.stream(Inputs(images)))
        return [self.named(results[index]) for index in range(len(results))]

    def attention(self, image: Any, points: Sequence[Sequence[float]] = ()) -> Result:
        """One image's detections, with `decoder_attention` [N, h, w] for each of them and
        `encoder_attention` [P, h, w] for each (x, y) pixel of `points`: the last layers', over the feature map."""
        batch = self._collate([self._prepare(Inputs(image), 0)], [0], None)
        with torch.inference_mode(), recording_attention(self.model) as recorded, autocast(self.device, self.dtype):
            result = self.model.decode(self.model.infer(batch.to(self.device)), batch, self.threshold)[0]
            result |= attention_maps(recorded, result["queries"], points, batch.original_sizes[0])
        return self.named({name: values.cpu() for name, values in result.items()})

    def named(self, result: Result) -> Result:
        """From the model's class indices to the dataset's ids and names."""
        ids, names, classes = self.config.ids, self.config.names, result["labels"].tolist()
        labels: Any = [ids[index] for index in classes]
        labels = torch.tensor(labels, dtype=torch.int64) if all(isinstance(label, int) for label in ids) else labels
        # Cloning turns inference tensors into ordinary ones, which callers may edit.
        tensors = {name: values.clone() for name, values in result.items() if name != "queries"}
        return tensors | {"labels": labels, "names": [names[index] for index in classes]}

    @torch.inference_mode()
    def stream(self, source: ImageSource, indices: Sequence[int] | None = None) -> Iterator[tuple[int, Result]]:
        """(index, result with class indices as labels), in order of size. While one batch runs, threads
        decode the next, and the host finishes the one before."""
        indices = range(len(source)) if indices is None else indices
        grid = bucket_grid(self.config.image_size)
        sizes = [resized(source.size(index), self.config.image_size, self.config.max_size) for index in indices]
        order = [indices[position] for position in by_size(sizes, grid if self.graphed else 1)]
        running = None
        for batch in self._batches(source, order, grid if self.graphed else None):
            started = self._start(batch)
            yield from self._finish(*running) if running else ()
            running = started
        yield from self._finish(*running) if running else ()

    def _batches(self, source: ImageSource, order: list[int], grid: int | None) -> Iterator[Batch]:
        groups = [order[first : first + self.batch_size] for first in range(0, len(order), self.batch_size)]
        if len(order) == 1:
            yield self._collate([self._prepare(source, order[0])], order, grid)
            return
        decoders = 1 if self.device.type == "cpu" else min(_MOST_DECODERS, os.cpu_count() or 1)
        with ThreadPoolExecutor(decoders) as decoding, ThreadPoolExecutor(1) as collating:

            def load(group: list[int]) -> Batch:
                return self._collate(list(decoding.map(lambda index: self._prepare(source, index), group)), group, grid)

            ahead = deque(collating.submit(load, group) for group in groups[:_BATCHES_AHEAD])
            for position in range(len(groups)):
                ahead.extend(collating.submit(load, group) for group in groups[position + _BATCHES_AHEAD :][:1])
                yield ahead.popleft().result()

    def _prepare(self, source: ImageSource, index: int) -> tuple[Tensor, dict[str, Tensor], tuple[int, int]]:
        image = source.image(index)
        size = image.shape[1], image.shape[2]
        plan = Plan(0, 0, size, resized(size, self.config.image_size, self.config.max_size))
        extras = {"proposals": apply_to_proposals(proposals_for(image), plan)} if self.model.needs_proposals else {}
        return apply_to_pixels(image, plan), extras, size

    def _collate(self, prepared: list[Any], indices: list[int], grid: int | None) -> Batch:
        images, extras, sizes = zip(*prepared, strict=True)
        batch = collate(images, extras, list(sizes), indices, grid)
        if self.device.type != "cuda":
            return batch
        with torch.cuda.device(self.device):
            return batch.pin_memory()

    def infer(self, batch: Batch) -> dict[str, Any]:
        """The model's own outputs for a batch on the device."""
        if self.graphed is None:
            with autocast(self.device, self.dtype):
                return self.model.infer(batch)
        outputs = self.graphed(*batch.tensors())
        return dict(zip(self._output_names, outputs, strict=True))

    def _infer_tensors(self, *tensors: Tensor) -> list[Tensor]:
        with autocast(self.device, self.dtype):
            outputs = self.model.infer(Batch.from_tensors(*tensors))
        self._output_names = list(outputs)
        return list(outputs.values())

    def _start(self, batch: Batch) -> tuple[dict[str, Any], Batch, Any]:
        outputs = self.infer(batch.to(self.device))
        if self.device.type != "cuda" or not self.model.replayable:
            return outputs, batch, None
        on_host = {name: values.to("cpu", non_blocking=True) for name, values in outputs.items()}
        return on_host, batch, torch.cuda.current_stream(self.device).record_event()

    def _finish(self, outputs: dict[str, Any], batch: Batch, copied: Any) -> Iterator[tuple[int, Result]]:
        if copied is not None:
            copied.synchronize()
        for index, result in zip(batch.indices, self.model.decode(outputs, batch, self.threshold), strict=True):
            if result["scores"].isnan().any():
                raise FloatingPointError(
                    f"the model gave NaN in {self.dtype}; its weights are damaged, or it needs precision fp32"
                )
            yield index, {name: values.cpu() for name, values in result.items()}

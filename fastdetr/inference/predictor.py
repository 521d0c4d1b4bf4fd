"""Images in, detections out."""

import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdetr.data.batching import bucket_grid
from fastdetr.inference.attention_maps import attention_maps, recording_attention
from fastdetr.inference.feeder import ErrorHandler, Feeder
from fastdetr.inference.inputs import ImageSource, Inputs, OneImage
from fastdetr.models.detector import Detector
from fastdetr.models.segmentation import PANOPTIC_THRESHOLD
from fastdetr.runtime.devices import autocast, pick_device, pick_dtype
from fastdetr.runtime.graphs import Graphs, with_memory_of_graphs
from fastdetr.structures.batch import Batch
from fastdetr.weights.pretrained import from_pretrained

Result = dict[str, Any]  # tensors, and lists of names or ids
DEFAULT_THRESHOLD = 0.5
_GPU_BATCH_SIZE = 16


class _Started(NamedTuple):
    """A batch that the device may still be working on."""

    batch: Batch
    outputs: dict[str, Any]
    copied_to_host: torch.cuda.Event | None


class Predictor:
    """Runs a model on images. It owns a copy of the model, with its weights folded and cast once.

    Several threads may call one predictor at once.

    Args:
        source: a model, or anything that `from_pretrained` takes.
        threshold: the lowest score to keep. It is 0.5 by default, and 0.85 for a panoptic model.
        device: by default the current GPU, or else the CPU.
        precision: fp32, bf16 or fp16. auto is fp16 on a GPU and fp32 on a CPU.
        batch_size: the most images in one forward pass. No result depends on it.
        cuda_graphs: whether to replay the forward pass as a CUDA graph where that is possible.
        overrides: fields of ModelConfig, as for `from_pretrained`.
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
        **overrides: object,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        if threshold is not None and not 0 <= threshold <= 1:
            raise ValueError(f"threshold must be within [0, 1], got {threshold}")
        if isinstance(source, Detector) and overrides:
            raise ValueError(f"{', '.join(overrides)} can be given with weights to load, not with a model")
        self.device = pick_device(device)
        self.dtype = pick_dtype(precision, self.device, training=False)
        self.model = copy.deepcopy(source) if isinstance(source, Detector) else from_pretrained(source, **overrides)
        self.model.to(self.device, torch.float32).fix_for_inference(self.dtype)
        self.config = self.model.live_config()
        if threshold is None:
            threshold = DEFAULT_THRESHOLD if self.config.stuff_classes is None else PANOPTIC_THRESHOLD
        self.threshold = threshold

        on_gpu = self.device.type == "cuda"
        self.batch_size = batch_size or (_GPU_BATCH_SIZE if on_gpu and self.model.ignores_padding else 1)
        self.graphs: Graphs | None = None
        if on_gpu and cuda_graphs and self.model.replayable:
            self.graphs = Graphs(self.device)
        self._output_names: list[str] = []

    def __call__(self, images: OneImage | Iterable[OneImage]) -> list[Result]:
        """Detects objects in paths, PIL images, uint8 tensors [3, H, W] or arrays [H, W, 3]: one, or many.

        Returns a dict for each image, with its N detections by falling score: `scores` [N], `labels` [N] (the
        training data's own ids), `names`, and `boxes` or `lines` [N, 4] as (x1, y1, x2, y2) in pixels. A model
        with a mask head adds boolean `masks` [N, H, W].
        """
        results = dict(self.stream(Inputs(images)))
        return [self.named(results[index]) for index in range(len(results))]

    def attention(self, image: OneImage, points: Sequence[Sequence[float]] = ()) -> Result:
        """Returns one image's detections, with the last layers' attention over its feature map.

        `decoder_attention` [N, h, w] has a map for each detection, and `encoder_attention` [P, h, w] has
        one for each (x, y) pixel of `points`.
        """
        (batch,) = Feeder(Inputs(image), self.model, self.device).batches([0], batch_size=1)
        with torch.inference_mode(), recording_attention(self.model) as recorded, autocast(self.device, self.dtype):
            (result,) = self.model.decode(self.model.infer(batch.to(self.device)), batch, self.threshold)
            (frame,) = self.model.box_frames(batch)
            result |= attention_maps(recorded, result["queries"], points, size=batch.original_sizes[0], frame=frame)
        return self.named({name: values.cpu() for name, values in result.items()})

    def named(self, result: dict[str, Tensor]) -> Result:
        """Turns a result of `stream` into one of a call: class indices become the dataset's ids and names."""
        ids = self.config.ids
        names = self.config.names
        classes = result["labels"].tolist()
        # Cloning turns inference tensors into ordinary ones, which callers may edit.
        named: Result = {name: values.clone() for name, values in result.items() if name != "queries"}
        named["names"] = [names[index] for index in classes]
        named["labels"] = [ids[index] for index in classes]
        if all(isinstance(class_id, int) for class_id in ids):
            named["labels"] = torch.tensor(named["labels"], dtype=torch.int64)
        return named

    @torch.inference_mode()
    def stream(
        self,
        source: ImageSource,
        indices: Sequence[int] | None = None,
        *,
        threshold: float | None = None,
        on_error: ErrorHandler | None = None,
    ) -> Iterator[tuple[int, dict[str, Tensor]]]:
        """Yields (index, result) for the images of `source`, in order of size. Labels are class indices.

        Args:
            indices: the images to take; by default all.
            threshold: for this call, in place of the predictor's own.
            on_error: takes the index and the error of each image that cannot be read, which is then left out.
                Without it, such an image raises.
        """
        if indices is None:
            indices = range(len(source))
        if threshold is None:
            threshold = self.threshold
        has_graphs = self.graphs is not None and self.graphs.enabled
        # Where padding would change the results, each size has a graph of its own.
        grid = bucket_grid(self.config.short_side) if has_graphs and self.model.ignores_padding else None
        feeder = Feeder(source, self.model, self.device, grid=grid, on_error=on_error)
        running = None
        for batch in feeder.batches(indices, self.batch_size):
            started = self._start(batch)
            if running is not None:  # the host finishes one batch while the device runs the next
                yield from self._finish(running, threshold)
            running = started
        if running is not None:
            yield from self._finish(running, threshold)

    @torch.inference_mode()
    def infer(self, batch: Batch) -> dict[str, Any]:
        """Returns the model's own outputs for a batch that is on the device."""
        return with_memory_of_graphs(lambda: self._infer(batch), self.device)

    def _infer(self, batch: Batch) -> dict[str, Any]:
        if self.graphs is not None:
            if self.graphs.enabled:
                outputs = self.graphs.run(self._infer_tensors, *batch.tensors())
                return dict(zip(self._output_names, outputs, strict=True))
            batch = self.model.without_bucket_padding(batch)
        with autocast(self.device, self.dtype):
            return self.model.infer(batch)

    def _infer_tensors(self, *tensors: Tensor) -> list[Tensor]:
        with autocast(self.device, self.dtype):
            outputs = self.model.infer(Batch.from_tensors(*tensors))
        self._output_names = list(outputs)
        return list(outputs.values())

    def _start(self, batch: Batch) -> _Started:
        outputs = self.infer(batch.to(self.device))
        if self.device.type != "cuda" or not self.model.replayable:
            return _Started(batch, outputs, copied_to_host=None)
        on_host = {name: values.to("cpu", non_blocking=True) for name, values in outputs.items()}
        return _Started(batch, on_host, copied_to_host=torch.cuda.current_stream(self.device).record_event())

    def _finish(self, started: _Started, threshold: float) -> Iterator[tuple[int, dict[str, Tensor]]]:
        if started.copied_to_host is not None:
            started.copied_to_host.synchronize()
        results = self.model.decode(started.outputs, started.batch, threshold)
        for index, result in zip(started.batch.indices, results, strict=True):
            if result["scores"].isnan().any():
                raise FloatingPointError(
                    f"the model gave NaN in {self.dtype}; its weights are damaged, or it needs precision fp32"
                )
            yield index, {name: values.cpu() for name, values in result.items()}

"""Workloads for DETR-R50's forward pass, on batches that are already on the device."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fastdetr.bench.inputs import Inputs
from fastdetr.bench.plain_detr import PlainDETR
from fastdetr.bench.seeded import INFERENCE_KERNELS, for_peers, random_batch, seeded_model
from fastdetr.bench.workload import OURS, Call, Case, Provider, Workload, assert_near
from fastdetr.config import ModelConfig, Size
from fastdetr.data.batching import bucket_grid
from fastdetr.data.sizing import resized
from fastdetr.inference.predictor import Predictor
from fastdetr.runtime.devices import autocast, pick_dtype


def _case(sizes: list[Size], batch_size: int, device: torch.device) -> Case:
    model = seeded_model(ModelConfig(), device).eval()
    dtype = pick_dtype("auto", device, training=False)
    grid = bucket_grid(ModelConfig.image_size) if device.type == "cuda" else None
    starts = range(0, len(sizes), batch_size)
    batches = [random_batch(sizes[start : start + batch_size], [{}], grid, device) for start in starts]
    nested = [for_peers(batch) for batch in batches]

    def timed_with(forward: Callable[[Any], object], given: Sequence[object]) -> Call:
        def run() -> list[object]:
            with torch.inference_mode(), autocast(device, dtype):
                return [forward(batch) for batch in given]

        return run

    providers: dict[str, Provider] = {
        OURS: lambda: timed_with(Predictor(model, device=device).infer, batches),
        "torch": lambda: timed_with(PlainDETR.like(model), nested),
        f"{OURS} model": lambda: timed_with(model, nested),
    }

    def check() -> None:
        ours = providers[OURS]()
        for _ in range(2 if device.type == "cuda" else 0):  # the third call is a replay
            ours()
        with torch.no_grad():
            expected = PlainDETR.like(model)(nested[0])["pred_logits"]
        assert_near(ours()[0]["pred_logits"], expected, 1e-3 if dtype == torch.float32 else 3e-2)

    peer_inputs = {"model": model, "batches": nested, "our_batches": batches, "timed_with": timed_with}
    return Case(providers, check, peer_inputs, steps_per_call=len(batches), is_one_op=False)


def workloads(inputs: Inputs) -> Iterator[Workload]:
    """A small image, the usual size alone and in a batch, and a few of COCO's sizes."""
    small = functools.partial(_case, [(400, 533)], 1)
    yield Workload("inference", "400x533 batch 1", small, INFERENCE_KERNELS, quick=True)
    for batch in (1, 16):
        make = functools.partial(_case, [(800, 1066)] * batch, batch)
        yield Workload("inference", f"800x1066 batch {batch}", make, INFERENCE_KERNELS, gpu_only=batch > 1)
    sizes = [resized(size, ModelConfig.image_size, ModelConfig.max_size) for size in inputs.photo_sizes(6)]
    yield Workload("inference", "COCO sizes batch 1", functools.partial(_case, sizes, 1), INFERENCE_KERNELS)

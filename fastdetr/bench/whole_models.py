"""Workloads for inference and a training step, with seeded weights and pixels."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdetr import models
from fastdetr.bench.inputs import FAMILIES, Inputs
from fastdetr.bench.measure import OURS, Case, Workload
from fastdetr.bench.plain_detr import PlainDETR
from fastdetr.bench.plain_loss import plain_criterion, weighted_sum
from fastdetr.config import LETR_SETTINGS, LossConfig, ModelConfig, Size
from fastdetr.data.batching import bucket_grid, by_size, collate
from fastdetr.data.sizing import resized
from fastdetr.inference.predictor import Predictor
from fastdetr.models.detector import Detector
from fastdetr.runtime.devices import autocast, pick_dtype
from fastdetr.structures.batch import Batch
from fastdetr.structures.nested import NestedTensor, outside
from fastdetr.training.config import TrainConfig
from fastdetr.training.objective import GraphedObjective, Objective
from fastdetr.training.optimization import Optimization
from fastdetr.training.recipes import completed

DETECTORS = ("detr", "faster_rcnn", "retinanet", "fast_rcnn", "rcnn")
_INFERENCE_KERNELS = "attention", "add_layer_norm", "bias_relu"
_TRAINING_KERNELS = *_INFERENCE_KERNELS, "match_cost", "linear_assignment", "set_loss"
_POOL = 4000


def seeded_model(config: ModelConfig, device: torch.device) -> Detector:
    torch.manual_seed(0)
    model = models.build(config)
    for name, buffer in model.named_buffers():  # light residual branches keep activations in half precision's range
        if name.endswith("bn3.weight"):
            buffer.fill_(0.2)
    return model.to(device)


def _pixels(size: Size) -> Tensor:
    """Coloured patches, so that selective search finds a usual number of regions."""
    patches = F.interpolate(torch.rand(1, 3, 15, 20), size, mode="bicubic")[0]
    return (255 * (patches + 0.03 * torch.randn(3, *size)).clamp(0, 1)).to(torch.uint8)


def _batch(sizes: Sequence[Size], targets: Sequence[Any], grid: int | None, device: torch.device) -> Batch:
    return collate([_pixels(size) for size in sizes], targets, list(sizes), list(range(len(sizes))), grid).to(device)


def for_peers(batch: Batch) -> NestedTensor:
    """Normalised, and padded only as far as the largest image."""
    height, width = (max(size[axis] for size in batch.sizes or ()) for axis in (0, 1))
    images = batch.normalised(ModelConfig.mean, ModelConfig.std).tensors[..., :height, :width].contiguous()
    return NestedTensor(images, outside(batch.extents, height, width))


def _check_outputs(model: Detector) -> None:
    images = NestedTensor(torch.randn(1, 3, 160, 200, device=next(model.parameters()).device))
    with torch.no_grad():
        ours, plain = (network.eval()(images)["pred_logits"] for network in (model, PlainDETR.like(model)))
    torch.testing.assert_close(ours, plain, rtol=0, atol=2e-2 if ours.is_cuda else 1e-3)  # cuDNN uses TF32 by default


def _inference(sizes: list[Size], batch_size: int, device: torch.device) -> Case:
    model, dtype = seeded_model(ModelConfig(), device).eval(), pick_dtype("auto", device, training=False)
    grid = bucket_grid(ModelConfig.image_size) if device.type == "cuda" else None
    batches = [
        _batch(sizes[first : first + batch_size], [{}], grid, device) for first in range(0, len(sizes), batch_size)
    ]

    def timed_with(forward: Callable[[Any], Any], given: Sequence[Any]) -> Callable[[], Any]:
        return torch.inference_mode()(autocast(device, dtype)(lambda: [forward(batch) for batch in given]))

    nested = [for_peers(batch) for batch in batches]
    providers: dict[str, Any] = {
        OURS: lambda: timed_with(Predictor(model, device=device).infer, batches),
        "torch": lambda: timed_with(PlainDETR.like(model), nested),
        f"{OURS} model": lambda: timed_with(model, nested),
    }
    return Case(
        providers,
        lambda: _check_outputs(model),
        {"model": model, "batches": nested, "timed_with": timed_with},
        len(batches),
    )


def _training_batches(
    inputs: Inputs, config: ModelConfig, batch_size: int, steps: int, grouped: bool, device: torch.device
) -> list[Batch]:
    lines = models.FAMILIES[config.architecture].key == "lines"
    grid = bucket_grid(config.image_size)
    sizes = inputs.training_sizes(_POOL, config, lines)
    order = torch.as_tensor(by_size(sizes, grid)) if grouped else torch.arange(_POOL)
    batches = []
    for indices in order.view(-1, batch_size)[torch.randperm(_POOL // batch_size)[:steps]].tolist():
        own_sizes = [sizes[index] for index in indices]
        targets = inputs.targets(FAMILIES["letr" if lines else "detr"], batch_size)
        for target, size in zip(targets, own_sizes if config.masks else (), strict=False):
            target["masks"] = F.interpolate(torch.rand(1, len(target["labels"]), 8, 8), size)[0] > 0.8
        batches.append(_batch(own_sizes, targets, grid if device.type == "cuda" and not config.masks else None, device))
    return batches


def _training(
    inputs: Inputs, config: ModelConfig, batch_size: int, grouped: bool, cpu_steps: int, device: torch.device
) -> Case:
    """Forward, criterion, backward, clipping and fused AdamW, with dropout and auxiliary losses."""
    batches = _training_batches(inputs, config, batch_size, 12 if device.type == "cuda" else cpu_steps, grouped, device)
    dtype = pick_dtype("auto", device, training=True)
    peer_batches = [
        (for_peers(batch), batch.target_dicts(models.FAMILIES[config.architecture].key)) for batch in batches
    ]

    def new_model() -> Detector:
        model = seeded_model(config, device).train()
        if config.masks:
            model.get_submodule("detr").requires_grad_(False)
        return model

    def ours() -> Callable[[], None]:
        model = new_model()
        objective: Any = Objective(model, model.build_criterion(LossConfig()).to(device), dtype)
        if objective.can_be_captured(device):
            objective = GraphedObjective(objective)
        optimization = Optimization(model, completed(TrainConfig(warmup_steps=0)), 10**6, dtype)

        def run() -> None:
            for batch in batches:
                objective(batch, torch.full((), float(sum(batch.counts)), device=device))[0].backward()
                optimization.step(0)

        return run

    def timed_with(model: torch.nn.Module, loss_of: Callable[[NestedTensor, Any], Tensor]) -> Callable[[], None]:
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)

        def run() -> None:
            for images, targets in peer_batches:
                with autocast(device, dtype):
                    loss = loss_of(images, targets)
                loss.backward()
                torch.nn.utils.clip_grad_norm_(parameters, 0.1, foreach=True)
                optimizer.step()
                optimizer.zero_grad()

        return run

    def plain() -> Callable[[], None]:
        model = new_model()
        criterion: Any = model.build_criterion(LossConfig()).to(device)
        # The stock modules have no mask head; its baseline is ours, on all queries as in the original.
        network, criterion = (model, criterion) if config.masks else (PlainDETR.like(model), plain_criterion(criterion))
        return timed_with(
            network, lambda images, targets: weighted_sum(criterion(network(images), targets), criterion.weight_dict)
        )

    providers = {OURS: ours, "all queries" if config.masks else "torch + scipy": plain}
    peer_inputs = {"config": config, "new_model": new_model, "timed_with": timed_with}
    return Case(
        providers, lambda: _check_outputs(seeded_model(config.changed(masks=False), device)), peer_inputs, len(batches)
    )


def _detector(name: str, device: torch.device) -> Case:
    """From pixels to detections. Selective search is cached after the first call, and not counted."""
    image = _pixels((480, 640))

    def ours() -> Callable[[], Any]:
        model = seeded_model(ModelConfig(architecture=name), device)
        return functools.partial(Predictor(model, device=device), image)

    return Case({OURS: ours}, lambda: None)


def workloads(inputs: Inputs) -> Iterator[Workload]:
    yield Workload(
        "inference", "400x533 batch 1", functools.partial(_inference, [(400, 533)], 1), _INFERENCE_KERNELS, True
    )
    for batch in (1, 16):
        make = functools.partial(_inference, [(800, 1066)] * batch, batch)
        yield Workload("inference", f"800x1066 batch {batch}", make, _INFERENCE_KERNELS, gpu_only=batch > 1)
    sizes = [resized(size, ModelConfig.image_size, ModelConfig.max_size) for size in inputs.photo_sizes(6)]
    yield Workload("inference", "COCO sizes batch 1", functools.partial(_inference, sizes, 1), _INFERENCE_KERNELS)

    detr = ModelConfig(aux_loss=True)
    cases = {
        "size 320 batch 2": (detr.changed(image_size=320), 2, False, 1),
        "batch 2": (detr, 2, False, 3),
        "batch 2 grouped": (detr, 2, True, 3),
        "batch 16": (detr, 16, False, 0),
        "batch 16 grouped": (detr, 16, True, 0),
        "masks batch 1": (detr.changed(masks=True), 1, False, 3),
        "letr_fine batch 2": (
            ModelConfig(architecture="letr_fine", num_classes=1, aux_loss=True, **LETR_SETTINGS),
            2,
            False,
            0,
        ),
    }
    for name, settings in cases.items():
        make = functools.partial(_training, inputs, *settings)
        yield Workload(
            "training_step", name, make, _TRAINING_KERNELS, name.startswith("size"), gpu_only=settings[3] == 0
        )


def detector_workloads() -> Iterator[Workload]:
    for name in DETECTORS:
        yield Workload(
            "detector", name, functools.partial(_detector, name), _INFERENCE_KERNELS if name == "detr" else ()
        )

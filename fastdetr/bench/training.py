"""Workloads for a training step: forward, criterion, backward, clipping and fused AdamW, with dropout and auxiliary
losses."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdetr import models
from fastdetr.bench.inputs import FAMILIES, Inputs
from fastdetr.bench.plain_detr import PlainDETR
from fastdetr.bench.plain_loss import plain_criterion, weighted_sum
from fastdetr.bench.seeded import INFERENCE_KERNELS, for_peers, random_batch, seeded_model
from fastdetr.bench.workload import OURS, Call, Case, Workload, assert_near
from fastdetr.config import LETR_SETTINGS, LossConfig, ModelConfig
from fastdetr.data.batching import bucket_grid, by_size
from fastdetr.losses.criterion import SetCriterion
from fastdetr.models.detector import Detector
from fastdetr.runtime.backends import backend
from fastdetr.runtime.devices import autocast, pick_dtype
from fastdetr.structures.batch import Batch
from fastdetr.structures.nested import NestedTensor
from fastdetr.structures.targets import TargetDicts
from fastdetr.training.config import TrainConfig
from fastdetr.training.objective import GraphedObjective, Objective
from fastdetr.training.optimization import Optimization
from fastdetr.training.recipes import completed

_KERNELS = *INFERENCE_KERNELS, "match_cost", "linear_assignment", "set_loss"
_DATASET_SIZE = 4000
_GPU_STEPS = 12
LossOf = Callable[[NestedTensor, TargetDicts], Tensor]


class _Setting(NamedTuple):
    config: ModelConfig
    batch_size: int
    cpu_steps: int  # 0 if it is too large for a CPU
    grouped: bool = False  # whether images of like size share a batch, as in the trainer


def _batches(inputs: Inputs, setting: _Setting, device: torch.device) -> list[Batch]:
    config = setting.config
    lines = models.FAMILIES[config.architecture].key == "lines"
    grid = bucket_grid(config.image_size)
    sizes = inputs.training_sizes(_DATASET_SIZE, config, lines)
    order = torch.as_tensor(by_size(sizes, grid)) if setting.grouped else torch.arange(_DATASET_SIZE)
    epoch = order.view(-1, setting.batch_size)
    steps = _GPU_STEPS if device.type == "cuda" else setting.cpu_steps
    has_graphs = device.type == "cuda" and not config.masks
    batches = []
    for indices in epoch[torch.randperm(len(epoch))[:steps]].tolist():
        own_sizes = [sizes[index] for index in indices]
        targets = inputs.targets(FAMILIES["letr" if lines else "detr"], setting.batch_size)
        if config.masks:
            for target, size in zip(targets, own_sizes, strict=True):
                target["masks"] = F.interpolate(torch.rand(1, len(target["labels"]), 8, 8), size)[0] > 0.8
        batches.append(random_batch(own_sizes, targets, grid if has_graphs else None, device))
    return batches


def _new_model(config: ModelConfig, device: torch.device) -> Detector:
    model = seeded_model(config, device).train()
    if config.masks:
        model.freeze_all_but_mask_head()
    return model


def _our_loss(model: Detector, device: torch.device) -> Callable[[Batch], Tensor]:
    """As the trainer computes it."""
    dtype = pick_dtype("auto", device, training=True)
    eager = Objective(model, model.build_criterion(LossConfig()).to(device), dtype)
    objective = GraphedObjective(eager) if eager.can_be_captured(device) else eager
    return lambda batch: objective(batch, torch.full((), float(sum(batch.counts)), device=device))[0]


def _baseline(model: Detector, device: torch.device) -> tuple[nn.Module, Callable[[dict, TargetDicts], Tensor]]:
    """The network and its loss. Stock modules have no mask head, so that baseline is ours on all queries."""
    ours = cast(SetCriterion, model.build_criterion(LossConfig()).to(device))
    network = model if model.config.masks else PlainDETR.like(model)
    criterion = ours if model.config.masks else plain_criterion(ours)
    return network, lambda outputs, targets: weighted_sum(criterion(outputs, targets), ours.weight_dict)


def _check(config: ModelConfig, batch: Batch, device: torch.device) -> None:
    """Compares one step's loss, and in fp32 its gradients, with the baseline's on each image without its padding."""
    config = config.changed(dropout=0.0)
    model = _new_model(config, device)
    loss_of = _our_loss(model, device)
    for _ in range(3 if device.type == "cuda" else 1):  # the third call is a replay
        model.zero_grad()
        loss = loss_of(batch)
        loss.backward()

    network, baseline_loss = _baseline(_new_model(config, device), device)
    in_fp32 = pick_dtype("auto", device, training=True) == torch.float32
    images = for_peers(batch).tensors
    with backend("reference"), torch.set_grad_enabled(in_fp32):
        crops = [images[None, image, :, :height, :width] for image, (height, width) in enumerate(batch.sizes or ())]
        outputs = _joined([network(NestedTensor(crop)) for crop in crops])
        expected = baseline_loss(outputs, batch.target_dicts(model.key))
    torch.testing.assert_close(loss, expected, rtol=1e-3 if in_fp32 else 5e-2, atol=0)
    if in_fp32:
        expected.backward()
        assert_near(_gradients(model), _gradients(network), 2e-2)


def _joined(per_image: list[dict]) -> dict:
    """Makes one batch's outputs from those of its images."""
    if len(per_image) == 1:
        return per_image[0]
    joined: dict = {}
    for name in per_image[0]:
        values = [outputs[name] for outputs in per_image]
        if name == "aux_outputs":
            joined[name] = [_joined(list(layer)) for layer in zip(*values, strict=True)]
        else:
            joined[name] = torch.cat(values)
    return joined


def _gradients(model: nn.Module) -> Tensor:
    by_name = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    return torch.cat([by_name[name].flatten() for name in sorted(by_name)])


def _case(inputs: Inputs, setting: _Setting, device: torch.device) -> Case:
    config = setting.config
    batches = _batches(inputs, setting, device)
    dtype = pick_dtype("auto", device, training=True)
    key = models.FAMILIES[config.architecture].key
    peer_batches = [(for_peers(batch), batch.target_dicts(key)) for batch in batches]
    new_model = functools.partial(_new_model, config, device)

    def ours() -> Call:
        model = new_model()
        loss_of = _our_loss(model, device)
        optimization = Optimization(model, completed(TrainConfig(warmup_steps=0)), 10**6, dtype)

        def run() -> None:
            for batch in batches:
                loss_of(batch).backward()
                optimization.step(0)

        return run

    def timed_with(model: nn.Module, loss_of: LossOf) -> Call:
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

    def plain() -> Call:
        network, loss_of = _baseline(new_model(), device)
        return timed_with(network, lambda images, targets: loss_of(network(images), targets))

    return Case(
        providers={OURS: ours, "all queries" if config.masks else "torch + scipy": plain},
        check=functools.partial(_check, config, batches[0], device),
        inputs={"config": config, "new_model": new_model, "timed_with": timed_with},
        steps_per_call=len(batches),
        is_one_op=False,
    )


def workloads(inputs: Inputs) -> Iterator[Workload]:
    """DETR-R50 with the paper's augmentation, its mask head, and LETR's second stage."""
    detr = ModelConfig(aux_loss=True)
    letr = ModelConfig(architecture="letr_fine", num_classes=1, aux_loss=True, **LETR_SETTINGS)
    settings = {
        "size 320 batch 2": _Setting(detr.changed(image_size=320), batch_size=2, cpu_steps=1),
        "batch 2": _Setting(detr, batch_size=2, cpu_steps=3),
        "batch 2 grouped": _Setting(detr, batch_size=2, cpu_steps=3, grouped=True),
        "batch 16": _Setting(detr, batch_size=16, cpu_steps=0),
        "batch 16 grouped": _Setting(detr, batch_size=16, cpu_steps=0, grouped=True),
        "masks batch 1": _Setting(detr.changed(masks=True), batch_size=1, cpu_steps=3),
        "letr_fine batch 2": _Setting(letr, batch_size=2, cpu_steps=0),
    }
    for name, setting in settings.items():
        make = functools.partial(_case, inputs, setting)
        yield Workload(
            "training_step", name, make, _KERNELS, quick=name.startswith("size"), gpu_only=setting.cpu_steps == 0
        )

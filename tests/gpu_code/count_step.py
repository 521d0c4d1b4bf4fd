"""Counts the launches and bytes of a DETR-R50 training step at 800x1066, batch 2 and bf16, and prints them as JSON.

    SIMULATED_GPU_VALUES=0 tests/simulated_gpu/run tests/gpu_code/count_step.py [fastdetr | transformers | patched]

A step is the forward pass, the criterion and the backward pass, up to the parameters' `grad`.
"""

import json
import re
import sys

import simulated_gpu
import torch

import fastdetr
from fastdetr.bench.seeded import for_peers, random_batch
from fastdetr.config import LossConfig, ModelConfig
from fastdetr.training.objective import GraphedObjective, Objective

GPU = torch.device("cuda", 0)
SIZES = [(800, 1066), (750, 1000)]
TARGETS = [{"labels": torch.arange(1, count + 1), "boxes": torch.full((count, 4), 0.4)} for count in (7, 12)]


def fastdetr_step(batch):
    """As the trainer runs it."""
    model = fastdetr.models.build(ModelConfig(num_classes=91, aux_loss=True)).to(GPU).train()
    objective = GraphedObjective(Objective(model, model.build_criterion(LossConfig()).to(GPU), torch.bfloat16))
    num_boxes = torch.full((), 19.0, device=GPU)

    def step():
        model.zero_grad()
        loss, _ = objective(batch, num_boxes)
        loss.backward()

    return step


def transformers_step(batch, patched):
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    backbone = ResNetConfig(out_features=["stage4"])
    model = DetrForObjectDetection(DetrConfig(backbone_config=backbone, num_labels=91, auxiliary_loss=True))
    model.to(GPU).train()
    for name, parameter in model.named_parameters():  # the same stages train as in ours
        if re.search(r"\.stages\.[123]\.", name):
            parameter.requires_grad_()
    if patched:
        fastdetr.patch(model)
    pixels, padding = for_peers(batch).decompose()
    labels = [{"class_labels": each["labels"].to(GPU), "boxes": each["boxes"].to(GPU)} for each in TARGETS]

    def step():
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(pixels, ~padding, labels=labels).loss
        loss.backward()

    return step


def main(name="fastdetr"):
    batch = random_batch(SIZES, TARGETS, None, GPU)
    step = fastdetr_step(batch) if name == "fastdetr" else transformers_step(batch, patched=name == "patched")
    for _ in range(3):  # the third is a replay
        with simulated_gpu.count() as counts:
            step()
    by_name = {name: [count, counts.bytes_by_name[name]] for name, count in counts.launches_by_name.most_common()}
    totals = {"launches": counts.launches + counts.replayed_launches, "in_graph": counts.replayed_launches}
    print(json.dumps({**totals, "bytes": counts.bytes_moved, "waits": counts.waits, "by_name": by_name}))


if __name__ == "__main__":
    main(*sys.argv[1:])

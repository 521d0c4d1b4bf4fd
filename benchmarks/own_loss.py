"""Workloads for the example of docs/own-loss.md, forward and backward, beside the same loss written layer by layer."""

import functools
import re
from pathlib import Path

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torchvision.ops import box_convert, box_iou, generalized_box_iou

from fastdetr.bench.inputs import FAMILIES
from fastdetr.bench.workload import OURS, Case, Workload

PAGE = Path(__file__).parents[1] / "docs/own-loss.md"


def from_the_page():
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], namespace)
    return namespace["my_loss"]


def corners(boxes):
    return box_convert(boxes, "cxcywh", "xyxy")


@torch.no_grad()
def usual_matching(logits, boxes, dicts):
    labels = torch.cat([target["labels"] for target in dicts])
    truth = torch.cat([target["boxes"] for target in dicts])
    giou = generalized_box_iou(corners(boxes.flatten(0, 1)), corners(truth))
    cost = -logits.flatten(0, 1).sigmoid()[:, labels] * (1 + giou) ** 2
    blocks = cost.view(*logits.shape[:2], -1).cpu().split([len(target["labels"]) for target in dicts], 2)
    return [tuple(map(torch.from_numpy, linear_sum_assignment(block[image]))) for image, block in enumerate(blocks)]


def usual_layer_loss(logits, boxes, dicts):
    indices = usual_matching(logits, boxes, dicts)
    images = torch.cat([torch.full_like(queries, image) for image, (queries, _) in enumerate(indices)])
    queries = torch.cat([queries for queries, _ in indices])
    labels = torch.cat([target["labels"][matched] for target, (_, matched) in zip(dicts, indices, strict=True)])
    truth = torch.cat([target["boxes"][matched] for target, (_, matched) in zip(dicts, indices, strict=True)])
    predicted = boxes[images, queries]

    class_targets = torch.zeros_like(logits)
    class_targets[images, queries, labels] = box_iou(corners(predicted.detach()), corners(truth)).diag() ** 1.5
    class_weights = logits.detach().sigmoid() ** 1.5
    class_weights[images, queries, labels] = 1
    class_loss = F.binary_cross_entropy_with_logits(logits, class_targets, class_weights, reduction="sum")
    l1 = (predicted - truth).abs().sum(1)
    giou_loss = 1 - generalized_box_iou(corners(predicted), corners(truth)).diag()
    return class_loss + ((2 - truth[:, 2] * truth[:, 3]) * (5 * l1 + 2 * giou_loss)).sum()


def usual_loss(logits, boxes, dicts):
    total = sum(usual_layer_loss(*layer, dicts) for layer in zip(logits, boxes, strict=True))
    return total / max(1, sum(len(target["labels"]) for target in dicts))


def case(inputs, batch, device):
    logits, boxes, dicts = inputs.problem(FAMILIES["deformable"], batch, "trained")
    leaves = [tensor.to(device).requires_grad_() for tensor in (logits, boxes)]
    dicts = [{name: tensor.to(device) for name, tensor in target.items()} for target in dicts]

    def step(loss_of):
        loss = loss_of(*leaves, dicts)
        return loss, *torch.autograd.grad(loss, leaves)

    ours = functools.partial(step, from_the_page())
    usual = functools.partial(step, usual_loss)
    return Case(
        {OURS: lambda: ours, "torch + scipy": lambda: usual},
        lambda: torch.testing.assert_close(ours(), usual(), rtol=1e-3, atol=1e-5),
    )


def workloads(inputs):
    for batch in (2, 8, 32):
        yield Workload("own_loss", f"batch {batch}", functools.partial(case, inputs, batch), (), quick=batch == 2)

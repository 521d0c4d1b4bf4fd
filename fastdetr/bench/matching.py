"""Workloads for the solver, the matching cost and the whole criterion."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou

from fastdetr import ops
from fastdetr.bench.inputs import FAMILIES, LAYERS, Family, Inputs
from fastdetr.bench.plain_loss import plain_criterion, weighted_sum
from fastdetr.bench.workload import OURS, Case, Workload
from fastdetr.losses.criterion import SetCriterion
from fastdetr.losses.matcher import HungarianMatcher
from fastdetr.runtime.backends import backend
from fastdetr.structures.targets import Targets


def _problem(
    inputs: Inputs, family: Family, batch: int, state: str, device: torch.device
) -> tuple[Tensor, Tensor, list[Any]]:
    logits, coords, targets = inputs.problem(family, batch, state)
    return (
        logits.to(device),
        coords.to(device),
        [{name: values.to(device) for name, values in own.items()} for own in targets],
    )


def _cost(logits: Tensor, coords: Tensor, targets: Targets, family: Family) -> Tensor:
    return ops.match_cost(logits, coords, targets, class_cost=family.class_cost, cost_giou=2 * (family.key == "boxes"))


def _assignment(cost: Tensor, counts: list[int]) -> Case:
    """`cost` is [L, B, G, Q, T]."""
    num_targets = torch.tensor(counts, device=cost.device)[:, None]

    def scipy_loop() -> list[Any]:
        # SciPy copies its input into rows, so it gets whichever side is contiguous.
        matrices, flipped = cost.cpu().numpy(), cost.stride(3) == 1
        blocks = (matrices[index][:, : counts[index[1]]] for index in np.ndindex(matrices.shape[:3]))
        return [linear_sum_assignment(block.T)[::-1] if flipped else linear_sum_assignment(block) for block in blocks]

    def solver(algorithm: str) -> Callable[[], Any]:
        return lambda: ops.linear_assignment(cost, num_targets, algorithm=algorithm)

    def check() -> None:
        matrices = cost.cpu().flatten(0, 2)
        best = torch.stack(
            [
                matrix[queries, matched].double().sum()
                for matrix, (queries, matched) in zip(matrices, scipy_loop(), strict=True)
            ]
        )
        for algorithm in ("hungarian", "auction"):
            chosen = solver(algorithm)().query_of_target.cpu().flatten(0, 2)
            total = (matrices.gather(1, chosen.clamp(min=0)[:, None])[:, 0].double() * (chosen >= 0)).sum(1)
            torch.testing.assert_close(total, best, rtol=1e-12, atol=1e-12)

    providers = {
        OURS: lambda: solver("hungarian"),
        "scipy": lambda: scipy_loop,
        f"{OURS} auction": lambda: solver("auction"),
    }
    return Case(providers, check, {"cost": cost, "counts": counts})


def _matcher_assignment(inputs: Inputs, family: Family, batch: int, state: str, device: torch.device) -> Case:
    logits, coords, targets = _problem(inputs, family, batch, state, device)
    cost = _cost(logits, coords, Targets.from_list(targets), family)
    return _assignment(cost.unflatten(2, (family.groups, -1)), [len(own["labels"]) for own in targets])


def _matrix_assignment(kind: str, problems: int, queries: int, targets: int, device: torch.device) -> Case:
    if kind == "uniform":
        cost = torch.rand(problems, queries, targets)
    elif kind == "distances":
        cost = torch.cdist(torch.rand(problems, queries, 2), torch.rand(problems, targets, 2))
    else:
        cost = torch.rand(problems, queries, 1) * torch.rand(problems, 1, targets)
    return _assignment(cost.to(device)[:, None, None], [targets])


def padded_cost(logits: Tensor, boxes: Tensor, labels: Tensor, truth: Tensor) -> Tensor:
    """The same formula by broadcasting over the padded targets, as a compiler would want it."""
    scores = logits.softmax(-1).gather(3, labels[:, None].expand(*logits.shape[:3], -1))
    first, second = (box_convert(part, "cxcywh", "xyxy") for part in (boxes, truth.expand(len(boxes), -1, -1, -1)))
    return 5 * (boxes[..., None, :] - truth[:, None]).abs().sum(-1) - scores - 2 * generalized_box_iou(first, second)


def _match_cost(inputs: Inputs, family: Family, batch: int, device: torch.device) -> Case:
    family = family._replace(class_cost="softmax", logits=family.logits + (family.class_cost == "focal"))
    logits, coords, dicts = _problem(inputs, family, batch, "trained", device)
    targets = Targets.from_list(dicts)
    arguments = logits, coords, targets.labels, targets.coords
    ours, plain = functools.partial(_cost, logits, coords, targets, family), functools.partial(padded_cost, *arguments)
    return Case(
        {OURS: lambda: ours, "torch": lambda: plain},
        lambda: torch.testing.assert_close(ours(), plain() * ~targets.padding()[:, None], atol=1e-4, rtol=1e-4),
        {"arguments": arguments},
    )


def _criterion(inputs: Inputs, family: Family, batch: int, state: str, device: torch.device) -> Case:
    logits, coords, targets = _problem(inputs, family, batch, state, device)
    leaves = logits.requires_grad_(), coords.requires_grad_()
    softmax = family.class_cost == "softmax"
    weights = {"loss_ce": 1.0} | ({"loss_bbox": 5.0, "loss_giou": 2.0} if family.key == "boxes" else {"loss_line": 5.0})
    weights |= {f"{name}_{layer}": weight for layer in range(LAYERS - 1) for name, weight in weights.items()}
    matcher = HungarianMatcher(1, 5, 2, class_cost=family.class_cost, groups=family.groups)
    class_loss = "cross_entropy" if softmax else "iou_bce" if family.groups > 1 else "focal"
    criterion = SetCriterion(
        family.logits - softmax, matcher, weights, 0.1, ["labels", family.key, "cardinality"], class_loss=class_loss
    )
    criterion.to(device)

    def step(losses_of: Callable[..., Any], total: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        *earlier, last = ({"pred_logits": a, f"pred_{family.key}": b} for a, b in zip(*leaves, strict=True))
        loss = total(losses_of(last | {"aux_outputs": earlier}, targets))
        return loss, *torch.autograd.grad(loss, leaves)

    def unfused() -> tuple[Tensor, ...]:
        with backend("reference"):
            return ours()

    ours, plain_total = (
        functools.partial(step, criterion, criterion.total),
        functools.partial(weighted_sum, weights=weights),
    )
    baseline = functools.partial(step, plain_criterion(criterion), plain_total) if softmax else unfused
    return Case(
        {OURS: lambda: ours, "torch + scipy" if softmax else "reference backend": lambda: baseline},
        # Queries that tie to within rounding may swap targets, which moves gradients but not the loss.
        lambda: torch.testing.assert_close(ours()[0], baseline()[0], rtol=1e-4, atol=0),
        {
            "timed_with": lambda losses_of: functools.partial(step, losses_of, plain_total),
            "family": family,
            "loss": lambda: ours()[0],
        },
    )


def workloads(inputs: Inputs) -> Iterator[Workload]:
    solver, states = ("linear_assignment",), ("trained", "spread", "collapsed")
    for (name, family), batch, state in itertools.product(FAMILIES.items(), (2, 8, 32), states):
        make = functools.partial(_matcher_assignment, inputs, family, batch, state)
        yield Workload(
            "linear_assignment",
            f"{name} batch {batch} {state}",
            make,
            solver,
            name in ("detr", "dense") and batch == 8 and state != "spread",
        )
    matrices = [("uniform", 208, 300, targets) for targets in (100, 300, 600)]
    matrices += [("uniform", 2, 4096, 4096), ("distances", 2, 2048, 2048), ("products", 2, 1000, 1000)]
    for matrix in matrices:
        make = functools.partial(_matrix_assignment, *matrix)
        yield Workload("linear_assignment", "{} {} of {}x{}".format(*matrix), make, solver, matrix[3] == 100)
    for name, batch in itertools.product(("detr", "dino", "dense"), (2, 8, 32)):
        make = functools.partial(_match_cost, inputs, FAMILIES[name], batch)
        yield Workload("match_cost", f"{name} batch {batch}", make, ("match_cost",), (name, batch) == ("detr", 8))
    for (name, family), batch in itertools.product(FAMILIES.items(), (2, 8, 32)):
        for state in states if name == "detr" else states[:1]:
            make = functools.partial(_criterion, inputs, family, batch, state)
            quick = (name, state) == ("detr", "trained")
            yield Workload(
                "criterion", f"{name} batch {batch} {state}", make, ("match_cost", *solver, "set_loss"), quick
            )

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastdetr import ops
from fastdetr.ops.linear_assignment import ALGORITHMS
from fastdetr.ops.match_cost import CLASS_COSTS
from fastdetr.structures.results import Assignment
from fastdetr.structures.targets import Targets

Outputs = Mapping[str, Any]
AnyTargets = Targets | Sequence[Mapping[str, Any]]
Indices = list[tuple[Tensor, Tensor]]


def coords_key(outputs: Outputs) -> str:
    return "lines" if "pred_lines" in outputs else "boxes"


def packed(targets: AnyTargets, device: torch.device, num_classes: int, key: str) -> Targets:
    """On `device`. Targets that start on the host are checked there, where an error can be raised."""
    if not isinstance(targets, Targets):
        targets = Targets.from_list(targets, key=key)
    if targets.counts.device == device:
        return targets
    on_host = targets.counts.is_cpu
    if on_host and not torch.compiler.is_compiling():
        targets.check(num_classes, boxes=key == "boxes")
    return targets.to(device, non_blocking=on_host)


def counts_of(targets: AnyTargets) -> list[int]:
    return targets.counts.tolist() if isinstance(targets, Targets) else [len(target["labels"]) for target in targets]


def index_pairs(assignment: Assignment, counts: Sequence[int], queries: int) -> Indices:
    """One layer's [B, G, T] as (queries, targets) per image, sorted by query. A failed problem pairs
    the first queries with the first targets, so that the pairs are in range and as many as usual."""
    query_of_target, status = assignment
    _, groups, capacity = query_of_target.shape
    group_size, device = queries // groups, query_of_target.device
    in_order = torch.arange(capacity, device=device)
    query_of_target = torch.where(status[..., None] == 0, query_of_target, in_order)
    first_query = torch.arange(groups, device=device)[:, None] * group_size
    unmatched = (query_of_target < 0) | (query_of_target >= group_size)
    keys = (query_of_target + first_query).masked_fill(unmatched, queries)
    if groups > 1:  # only real targets of a failed group may count, or they would crowd out the next group's
        limits = torch.cat([in_order.new_full((1,), count) for count in counts])
        keys = keys.masked_fill(in_order >= limits[:, None, None], queries)
    sorted_queries, order = keys.flatten(1).sort(1)
    sorted_targets = order % max(capacity, 1)
    lengths = [groups * min(count, group_size) for count in counts]
    return [(sorted_queries[image, :length], sorted_targets[image, :length]) for image, length in enumerate(lengths)]


class HungarianMatcher(nn.Module):
    """The cheapest one-to-one pairing of queries and targets, within each of `groups` equal groups of queries."""

    def __init__(
        self,
        cost_class: float = 1,
        cost_bbox: float = 1,
        cost_giou: float = 1,
        *,
        class_cost: str = "softmax",
        groups: int = 1,
        algorithm: str = "hungarian",
        alpha: float = 0.25,
        gamma: float = 2,
    ) -> None:
        super().__init__()
        if cost_class == cost_bbox == cost_giou == 0:
            raise ValueError("at least one of the matcher's cost weights must not be zero")
        if class_cost not in CLASS_COSTS or algorithm not in ALGORITHMS or groups < 1:
            allowed = f"class_cost in {CLASS_COSTS}, algorithm in {ALGORITHMS} and groups >= 1"
            raise ValueError(f"the matcher needs {allowed}, got {class_cost!r}, {algorithm!r} and {groups}")
        self.cost_class, self.cost_bbox, self.cost_giou = cost_class, cost_bbox, cost_giou
        self.class_cost, self.groups, self.algorithm, self.alpha, self.gamma = (
            class_cost,
            groups,
            algorithm,
            alpha,
            gamma,
        )

    def assign(self, logits: Tensor, coords: Tensor, targets: Targets, key: str = "boxes") -> Assignment:
        """[..., B, G, T] for any number of layers at once, in two launches."""
        cost = ops.match_cost(
            logits,
            coords,
            targets,
            class_cost=self.class_cost,
            cost_class=self.cost_class,
            cost_l1=self.cost_bbox,
            cost_giou=self.cost_giou if key == "boxes" else 0,
            alpha=self.alpha,
            gamma=self.gamma,
        )
        return ops.linear_assignment(self.by_group(cost), targets.counts[:, None], algorithm=self.algorithm)

    def by_group(self, cost: Tensor) -> Tensor:
        """[..., Q, T] as [..., G, Q / G, T]."""
        *outer, queries, capacity = cost.shape
        if queries % self.groups:
            raise ValueError(f"{queries} queries do not divide into {self.groups} groups")
        return cost.view(*outer, self.groups, queries // self.groups, capacity)

    def forward(self, outputs: Outputs, targets: AnyTargets) -> Indices:
        """The pairs' lengths come from the host, so `Targets` on a GPU cost a synchronisation; dicts do not."""
        logits, key = outputs["pred_logits"], coords_key(outputs)
        num_classes = logits.shape[-1] - (self.class_cost == "softmax")
        assignment = self.assign(logits, outputs[f"pred_{key}"], packed(targets, logits.device, num_classes, key), key)
        return index_pairs(assignment, counts_of(targets), logits.shape[1])

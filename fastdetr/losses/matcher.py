"""The one-to-one pairing of queries and targets."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fastdetr import ops
from fastdetr.ops.linear_assignment import ALGORITHMS
from fastdetr.ops.machinery.validation import check_choice
from fastdetr.ops.match_cost import CLASS_COSTS
from fastdetr.structures.results import Assignment, Indices
from fastdetr.structures.targets import AnyTargets, Targets, counts_of, packed

# A model's result: `pred_logits`, `pred_boxes` or `pred_lines`, and whatever else its family adds.
Outputs = Mapping[str, Any]


def coords_key(outputs: Outputs) -> str:
    """Returns "lines" or "boxes": the key of the targets' coords, and after `pred_` that of the predictions'."""
    return "lines" if "pred_lines" in outputs else "boxes"


class HungarianMatcher(nn.Module):
    """Finds the cheapest one-to-one pairing of queries and targets.

    To change the cost, override `cost`. The criterion then still matches all layers at once.

    Args:
        cost_class: The weight of the class cost.
        cost_bbox: The weight of the L1 distance.
        cost_giou: The weight of minus the GIoU. Line segments have none.
        class_cost: "softmax" or "focal".
        groups: The queries form this many equal groups, each of which is matched to all the targets.
        algorithm: "hungarian" or "auction".
        alpha: The focal cost's weight of the positive.
        gamma: The focal cost's exponent.
    """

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
        check_choice("class_cost", class_cost, CLASS_COSTS)
        check_choice("algorithm", algorithm, ALGORITHMS)
        if groups < 1:
            raise ValueError(f"groups must be at least 1, got {groups}")
        self.cost_class = cost_class
        self.cost_bbox = cost_bbox
        self.cost_giou = cost_giou
        self.class_cost = class_cost
        self.groups = groups
        self.algorithm = algorithm
        self.alpha = alpha
        self.gamma = gamma

    def cost(self, logits: Tensor, coords: Tensor, targets: Targets, key: str = "boxes") -> Tensor:
        """Returns the costs [..., B, Q, T] of logits [..., B, Q, C] and coords [..., B, Q, 4] of the kind `key`."""
        return ops.match_cost(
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

    def solve(self, cost: Tensor, targets: Targets) -> Assignment:
        """Returns the assignment [..., B, G, T] for costs [..., B, Q, T]."""
        return ops.linear_assignment(self.by_group(cost), targets.counts[:, None], algorithm=self.algorithm)

    def by_group(self, cost: Tensor) -> Tensor:
        """Views costs [..., Q, T] as [..., G, Q / G, T]."""
        queries = cost.shape[-2]
        if queries % self.groups:
            raise ValueError(f"{queries} queries do not divide into {self.groups} groups")
        return cost.unflatten(-2, (self.groups, queries // self.groups))

    def forward(self, outputs: Outputs, targets: AnyTargets) -> Indices:
        """Matches one layer's outputs, and returns each image's (queries, targets), sorted by query.

        The pairs' lengths come from the host, so `Targets` on a GPU cost a wait for the device; dicts do not.
        """
        logits = outputs["pred_logits"]
        key = coords_key(outputs)
        object_classes = logits.shape[-1] - int(self.class_cost == "softmax")
        padded = packed(targets, logits.device, object_classes, key)
        cost = self.cost(logits, outputs[f"pred_{key}"], padded, key)
        return ops.index_pairs(self.solve(cost, padded), self.by_group(cost), counts_of(targets))

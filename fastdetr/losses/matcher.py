"""The one-to-one pairing of queries and targets."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastdetr import ops
from fastdetr.ops.linear_assignment import ALGORITHMS
from fastdetr.ops.machinery.masks import SAMPLINGS
from fastdetr.ops.machinery.validation import check_choice
from fastdetr.ops.match_cost import CLASS_COSTS
from fastdetr.structures.results import Assignment, Indices
from fastdetr.structures.targets import AnyTargets, Targets, counts_of, packed, zero_coords

# A model's result: `pred_logits`, `pred_boxes`, `pred_lines` or `pred_masks`, and whatever else its family adds.
Outputs = Mapping[str, Any]


def coords_key(outputs: Outputs) -> str:
    """Returns "lines" or "boxes", the key of the targets' coords; or "masks" for a model that predicts neither."""
    if "pred_lines" in outputs:
        return "lines"
    return "masks" if "pred_masks" in outputs and "pred_boxes" not in outputs else "boxes"


def coords_of(outputs: Outputs, key: str) -> Tensor:
    """Returns one layer's coords [B, Q, 4] of the kind `key`."""
    logits = outputs["pred_logits"]
    return zero_coords(logits.shape[:-1], logits.device) if key == "masks" else outputs[f"pred_{key}"]


def required_masks(masks: Tensor | None, logits: Tensor) -> Tensor:
    """Returns a layer's masks, or raises unless it has one for each query of its logits [B, Q, C]."""
    if masks is None or masks.shape[:2] != logits.shape[:2]:
        given = None if masks is None else tuple(masks.shape)
        expected = f"[{logits.shape[0]}, {logits.shape[1]}, h, w]"
        raise ValueError(f"point-sampled mask costs and losses need pred_masks {expected} in every layer, got {given}")
    return masks


class HungarianMatcher(nn.Module):
    """Finds the cheapest one-to-one pairing of queries and targets.

    To change the cost, override `cost` or `mask_cost`. The criterion then still matches all layers at once.
    A model that predicts only masks has no L1 or GIoU cost.

    Args:
        cost_class: The weight of the class cost.
        cost_bbox: The weight of the L1 distance.
        cost_giou: The weight of minus the GIoU. Line segments have none.
        class_cost: "softmax" or "focal".
        groups: The queries form this many equal groups, each of which is matched to all the targets.
        algorithm: "hungarian" or "auction".
        alpha: The focal cost's weight of the positive.
        gamma: The focal cost's exponent.
        cost_mask: The weight of the masks' cross-entropy, on random points.
        cost_dice: The weight of the masks' Dice loss, on the same points.
        num_points: The number of those points.
        mask_sampling: How the target masks are read there: "bilinear" or "nearest".
        share_points: Whether the whole batch has one set of points, and not each image its own.
        iou_eps: Is added to the areas that the GIoU divides by, here and in the criterion. DINO has 1e-6.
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
        cost_mask: float = 0,
        cost_dice: float = 0,
        num_points: int = 12544,
        mask_sampling: str = "bilinear",
        share_points: bool = False,
        iou_eps: float = 0,
    ) -> None:
        super().__init__()
        if cost_class == cost_bbox == cost_giou == cost_mask == cost_dice == 0:
            raise ValueError("at least one of the matcher's cost weights must not be zero")
        check_choice("class_cost", class_cost, CLASS_COSTS)
        check_choice("algorithm", algorithm, ALGORITHMS)
        check_choice("mask_sampling", mask_sampling, SAMPLINGS)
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
        self.iou_eps = iou_eps
        self.cost_mask = cost_mask
        self.cost_dice = cost_dice
        self.num_points = num_points
        self.mask_sampling = mask_sampling
        self.share_points = share_points

    @property
    def matches_masks(self) -> bool:
        """Whether there is a mask cost."""
        return self.cost_mask != 0 or self.cost_dice != 0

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
            iou_eps=self.iou_eps,
        )

    def draw_points(self, images: int, device: torch.device) -> Tensor:
        """Draws the points [B or 1, K, 2] for one layer's mask costs, from the device's default generator."""
        points = torch.empty(1 if self.share_points else images, self.num_points, 2, device=device)
        for image in range(len(points)):  # on a GPU, one draw for all would give other numbers than Mask2Former gets
            points[image].uniform_()
        return points

    def mask_cost(self, masks: Tensor, targets: Targets, points: Tensor) -> Tensor:
        """Returns the costs [B, Q, T] of one layer's mask logits [B, Q, h, w], which are added to `cost`."""
        return ops.mask_cost(
            masks, targets, points, cost_mask=self.cost_mask, cost_dice=self.cost_dice, sampling=self.mask_sampling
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
        padded = packed(targets, logits.device, object_classes, key, masks=self.matches_masks)
        cost = self.cost(logits, coords_of(outputs, key), padded, key)
        if self.matches_masks:
            masks = required_masks(outputs.get("pred_masks"), logits)
            cost = cost + self.mask_cost(masks, padded, self.draw_points(len(masks), masks.device))
        return ops.index_pairs(self.solve(cost, padded), self.by_group(cost), counts_of(targets))

"""The point-sampled mask costs and losses of Mask2Former and its successors, for a stack of layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastdetr import ops
from fastdetr.losses.matcher import HungarianMatcher
from fastdetr.ops.machinery.masks import SAMPLINGS, masks_of
from fastdetr.ops.machinery.validation import check_choice
from fastdetr.structures.targets import Targets


class DrawnPoints(NamedTuple):
    """The random points from which those of P pairs are chosen."""

    candidates: Tensor  # [P, N, 2]
    extra: Tensor  # [P, E, 2]


@dataclass(frozen=True)
class PointLoss:
    """The cross-entropy and Dice losses of matched masks, on random points that favour the uncertain places.

    Attributes:
        num_points: K, the points of each pair.
        oversample_ratio: This times K candidates are drawn.
        importance_sample_ratio: This share of K is the least certain candidates. The rest is drawn afresh.
        sampling: How the targets are read: "bilinear" or "nearest".
    """

    num_points: int = 12544
    oversample_ratio: float = 3.0
    importance_sample_ratio: float = 0.75
    sampling: str = "bilinear"

    def __post_init__(self) -> None:
        check_choice("sampling", self.sampling, SAMPLINGS)
        if self.num_points < 1:
            raise ValueError(f"num_points must be at least 1, got {self.num_points}")
        if not 0 <= self.importance_sample_ratio <= min(1, self.oversample_ratio):
            ratios = f"{self.importance_sample_ratio} and {self.oversample_ratio}"
            raise ValueError(
                f"importance_sample_ratio must be within [0, 1] and at most oversample_ratio, got {ratios}"
            )

    @property
    def kept_candidates(self) -> int:
        """How many of a pair's points are chosen among the candidates."""
        return int(self.importance_sample_ratio * self.num_points)

    def draw(self, pairs: int, device: torch.device) -> DrawnPoints:
        """Draws the points for so many pairs, from the device's default generator."""
        candidates = torch.rand(pairs, int(self.num_points * self.oversample_ratio), 2, device=device)
        extra = torch.rand(pairs, self.num_points - self.kept_candidates, 2, device=device)
        return DrawnPoints(candidates, extra)

    def __call__(self, masks: Tensor, targets: Targets, pairs: Tensor, drawn: DrawnPoints | None = None) -> Tensor:
        """Returns the two losses [2, P] of pairs [3, P] among logits [B, Q, h, w], as `ops.mask_loss` does."""
        if drawn is None:
            drawn = self.draw(pairs.shape[1], masks.device)
        points = ops.uncertain_points(masks, pairs, drawn.candidates, self.kept_candidates, drawn.extra)
        return ops.mask_loss(masks, targets, pairs, points, sampling=self.sampling)


class MaskStack:
    """The masks of L layers that are matched together. They are never copied into one tensor.

    All points are drawn at the start, in the order in which Mask2Former draws them as it goes layer by layer. So a
    seed gives the same points here as there.

    Args:
        layers: Each layer's logits [B, Q, h, w].
        targets: With masks.
        groups: The number of query groups.
        matcher: Gives the mask costs. None if there are none.
        point_loss: None if there are no mask losses.
    """

    def __init__(
        self,
        layers: Sequence[Tensor],
        targets: Targets,
        groups: int,
        matcher: HungarianMatcher | None,
        point_loss: PointLoss | None,
    ) -> None:
        self._layers = layers
        self._targets = targets
        self._matcher = matcher
        self._point_loss = point_loss
        images, queries = layers[0].shape[:2]
        self._group_size = queries // groups
        self._pairs_per_group = [min(count, self._group_size) for count in masks_of(targets, layers[0]).counts]
        self._cost_points: list[Tensor] = []
        self._loss_points: list[DrawnPoints] = []
        for masks in layers:
            if matcher is not None:
                self._cost_points.append(matcher.draw_points(images, masks.device))
            if point_loss is not None:
                self._loss_points.append(point_loss.draw(groups * sum(self._pairs_per_group), masks.device))

    def cost(self) -> Tensor:
        """Returns the mask costs [L, B, Q, T], stored target-major."""
        assert self._matcher is not None
        costs = []
        for masks, points in zip(self._layers, self._cost_points, strict=True):
            costs.append(self._matcher.mask_cost(masks, self._targets, points).mT)
        return torch.stack(costs).mT

    def summed_losses(self, query_of_target: Tensor) -> Tensor:
        """Returns each layer's two losses [L, 2], summed over the pairs [L, B, G, T]. Padding must be -1.

        Call it once: it frees each layer's candidate points as it goes.
        """
        assert self._point_loss is not None
        losses = []
        for masks, pairs in zip(self._layers, self._listed(query_of_target).unbind(), strict=True):
            losses.append(self._point_loss(masks, self._targets, pairs, self._loss_points.pop(0)))
        return torch.stack(losses).sum(2)

    def _listed(self, query_of_target: Tensor) -> Tensor:
        """Lists the pairs as [L, 3, P], by image and then by query. A failed matching's have the query -1."""
        _, images, groups, capacity = query_of_target.shape
        device = query_of_target.device
        queries, slots = query_of_target.sort(3)
        if groups > 1:
            first_query = torch.arange(0, groups * self._group_size, self._group_size, device=device)[:, None]
            queries = (queries + first_query).where(queries >= 0, queries)
        image_of_slot = torch.arange(images, device=device)[:, None, None].expand_as(queries)
        pairs = torch.stack([image_of_slot, queries, slots], 1)
        # Slots without a query have sorted to the front.
        counts = enumerate(self._pairs_per_group)
        return torch.cat([pairs[:, :, image, :, capacity - count :].flatten(2) for image, count in counts], 2)

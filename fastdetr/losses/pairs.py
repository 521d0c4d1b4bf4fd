"""The pairs that box losses are taken on, and D-FINE's union of all layers' pairs."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdetr.structures.targets import Targets


class Slots(NamedTuple):
    """P = G x T places for a pair, per layer and image. One without a pair holds harmless values."""

    matched: Tensor  # boolean [L, B, P]
    query: Tensor  # [L, B, P], counted over all groups
    truth: Tensor  # [B, P, 4]

    def rows(self, predictions: Tensor) -> Tensor:
        """Picks each slot's row [L, B, P, N] from predictions [L, B, Q, N]."""
        return predictions.gather(2, self.query[..., None].expand(-1, -1, -1, predictions.shape[3]))


class Pairs(NamedTuple):
    """Which query has which target in each of L layers, and what sums over these pairs are divided by."""

    targets: Targets
    query_of_target: Tensor  # [L, B, G, T], counted within each group, with -1 for no query
    num_boxes: Tensor | float

    def slots(self, queries: int) -> Slots:
        """Lays the pairs out in one row per image, for predictions with so many queries."""
        groups = self.query_of_target.shape[2]
        matched = (self.query_of_target >= 0) & ~self.targets.padding()[:, None]
        query = self.query_of_target
        truth = self.targets.coords
        if groups > 1:
            first_query = torch.arange(0, queries, queries // groups, device=query.device)
            query = query + first_query[:, None]
            truth = truth.repeat(1, groups, 1)
        return Slots(matched.flatten(2), query.clamp(0, queries - 1).flatten(2), truth)


def union_of_layers(query_of_target: Tensor, targets: Targets, queries: int) -> tuple[Targets, Tensor]:
    """Pools the pairs of L layers. Each query keeps the target that it had most often, and on a tie the earliest.

    Args:
        query_of_target: The solver's, [L, B, T].
        targets: The batch's.
        queries: The number of queries.

    Returns:
        The targets with each repeated L times, since one may now have that many queries, and their queries [B, T x L].
    """
    layers, images, capacity = query_of_target.shape
    by_target = query_of_target.permute(1, 2, 0)
    votes = (by_target[..., None] == by_target[..., None, :]).sum(3).flatten(1)
    query = by_target.flatten(1)
    places = capacity * layers
    priority = votes * places - torch.arange(places, device=query.device)
    bucket = query + 1  # the first collects the places without a query
    highest = priority.new_zeros(images, queries + 1).scatter_reduce_(1, bucket, priority, "amax")
    repeated = Targets(
        labels=targets.labels.repeat_interleave(layers, 1),
        coords=targets.coords.repeat_interleave(layers, 1),
        counts=targets.counts * layers,
    )
    return repeated, query.where(priority == highest.gather(1, bucket), -1)

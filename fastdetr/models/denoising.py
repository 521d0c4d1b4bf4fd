"""Contrastive denoising queries (Zhang et al., 2023) of a fixed length, drawn without a wait for the device.

With T the batch's largest count of targets, there are G = max(1, budget // T) groups of T positive and T negative
queries, as in RT-DETR. But there are always P = max(budget, capacity) places for positives, and then P for negatives.
Those beyond G x T are unused: no used query attends to them, and no loss counts them.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdetr.structures.targets import Targets

_UNUSED = -1
_ORDINARY = -2
_EPSILON = 1e-5


class Denoising(NamedTuple):
    """The 2P denoising queries of a batch, and the targets that the positive ones must recover."""

    labels: Tensor  # int64 [B, 2P]; an image with fewer than T targets has `num_classes` in the other places
    box_logits: Tensor  # [B, 2P, 4], the inverse sigmoid of (cx, cy, w, h)
    group: Tensor  # int64 [2P]
    num_groups: Tensor  # int64 []
    targets: Targets  # each image's own, G times over, with capacity P
    query_of_target: Tensor  # int64 [B, 1, P]

    @property
    def unused(self) -> Tensor:
        """Boolean [2P]."""
        return self.group == _UNUSED

    def attention_mask(self, ordinary_queries: int) -> Tensor:
        """Returns the additive mask [2P + Q, 2P + Q]. A query sees its own group and the Q ordinary queries."""
        group = F.pad(self.group, (0, ordinary_queries), value=_ORDINARY)
        visible = (group[:, None] == group) | (group == _ORDINARY)
        return torch.where(visible, 0.0, -torch.inf)


def draw(targets: Targets, num_classes: int, budget: int, label_noise: float, box_noise: float) -> Denoising:
    """Makes noisy copies of a batch's targets.

    Args:
        targets: The batch's.
        num_classes: Labels are below this.
        budget: The number of positive queries to aim for.
        label_noise: A label is drawn anew with half this probability.
        box_noise: A positive box's edges move by up to this many half sides, and a negative's by once to twice that.
    """
    capacity = targets.labels.shape[1]
    places = max(budget, capacity)
    labels = F.pad(targets.labels, (0, places - capacity))
    boxes = F.pad(targets.coords, (0, 0, 0, places - capacity))
    counts = targets.counts[:, None]

    place = torch.arange(places, device=counts.device)
    most_targets = counts.max()
    group_size = most_targets.clamp(min=1)
    num_groups = (budget // group_size).clamp(min=1)
    is_used = place < num_groups * most_targets
    group = (place // group_size).where(is_used, _UNUSED)

    target = (place % group_size).repeat(2)
    has_target = is_used.repeat(2) & (target < counts)
    noisy_labels = _noisy_labels(labels[:, target], num_classes, label_noise).where(has_target, num_classes)
    noisy_boxes = _noisy_boxes(boxes[:, target].where(has_target[..., None], 0), box_noise)
    box_logits = (noisy_boxes.clamp(min=_EPSILON) / (1 - noisy_boxes).clamp(min=_EPSILON)).log()

    # An image's pair number `place` is of this target, in this group.
    paired_target = place % counts.clamp(min=1)
    paired_group = place // counts.clamp(min=1)
    query = (paired_group * group_size + paired_target).where(place < num_groups * counts, -1)
    repeated = Targets(
        labels=labels.gather(1, paired_target),
        coords=boxes.take_along_dim(paired_target[..., None], 1),
        counts=targets.counts * num_groups,
    )
    return Denoising(noisy_labels, box_logits, group.repeat(2), num_groups, repeated, query[:, None])


def _noisy_labels(labels: Tensor, num_classes: int, noise: float) -> Tensor:
    is_redrawn = torch.rand_like(labels, dtype=torch.float32) < noise / 2
    return torch.where(is_redrawn, torch.randint_like(labels, 0, num_classes), labels)


def _noisy_boxes(boxes: Tensor, noise: float) -> Tensor:
    """The second half of boxes [B, 2P, 4] are the negatives."""
    centre, size = boxes.chunk(2, -1)
    corners = torch.cat([centre - size / 2, centre + size / 2], -1)
    distance = torch.rand_like(corners)
    distance[:, boxes.shape[1] // 2 :].add_(1)
    sign = 2 * torch.randint_like(corners, 0, 2) - 1
    low, high = (corners + sign * distance * noise * size.repeat(1, 1, 2) / 2).clamp(0, 1).chunk(2, -1)
    return torch.cat([(low + high) / 2, high - low], -1)

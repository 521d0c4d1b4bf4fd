"""The one route from predictions to set losses. `SetCriterion` and the adapters of `patch` only translate names."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from fastdetr import ops
from fastdetr.losses.layers import Layer, stacks_of
from fastdetr.losses.localisation import Localisation
from fastdetr.losses.matcher import HungarianMatcher, required_masks
from fastdetr.losses.pairs import Pairs, union_of_layers
from fastdetr.losses.point_masks import MaskStack, PointLoss
from fastdetr.losses.scored import ScoredStack
from fastdetr.reference.class_loss import ClassLoss
from fastdetr.structures.targets import Targets


@dataclass
class LossCore:
    """Matches and scores any number of layers, in a few launches for each stack of layers that are alike.

    Attributes:
        matcher: Gives the cost and solves it.
        class_loss: The classification loss.
        class_weight: [C], for the softmax losses.
        key: "boxes", "lines", or "masks" for neither.
        point_loss: The mask losses, if every layer has them.
        iou_eps: As in `ops.set_loss`.
        localisation: The settings of D-FINE's losses, which the layers with edges then get.
        union_matching: As in D-FINE, every matched layer's box losses take the union of all their pairs.
        averages_over_ranks: Whether the size of that union is averaged over ranks.
    """

    matcher: HungarianMatcher
    class_loss: ClassLoss
    class_weight: Tensor | None = None
    key: str = "boxes"
    point_loss: PointLoss | None = None
    iou_eps: float = 0.0
    localisation: Localisation | None = None
    union_matching: bool = False
    averages_over_ranks: bool = True

    def score(self, layers: Sequence[Layer], targets: Targets, num_boxes: Tensor | float) -> list[ScoredStack]:
        """Scores the layers against the targets. `num_boxes` is what a matched layer's sums are divided by."""
        stacks = [self.score_stack(stack, targets, num_boxes) for stack in stacks_of(layers)]
        if self.union_matching:
            self._score_boxes_on_union([stack for stack in stacks if stack.cost is not None], targets)
        if self.localisation is not None:
            _score_edges(self.localisation, stacks)
        return stacks

    def score_stack(self, layers: list[Layer], targets: Targets, num_boxes: Tensor | float) -> ScoredStack:
        """Gives the class and box losses of layers that all stack with each other."""
        first = layers[0]
        logits = torch.stack([layer.logits for layer in layers])
        coords = torch.stack([layer.coords for layer in layers])
        if first.class_agnostic:
            targets = dataclasses.replace(targets, labels=torch.zeros_like(targets.labels))
        status = cost = mask_terms = None
        masks = self._mask_stack(layers, targets)
        if first.given_pairs is None:
            cost = self.matcher.cost(logits.detach(), coords.detach(), targets, self.key)
            if masks is not None and self.matcher.matches_masks:
                cost = cost + masks.cost()
            query_of_target, status = self.matcher.solve(cost, targets)
            cost = self.matcher.by_group(cost)
        else:
            query_of_target = first.given_pairs.expand(len(layers), -1, -1, -1)
            num_boxes = num_boxes * (first.given_pairs.shape[1] / self.matcher.groups)
        loss = ops.set_loss(
            logits,
            coords,
            targets,
            query_of_target,
            class_loss=self.class_loss.name,
            alpha=self.class_loss.alpha,
            gamma=self.class_loss.gamma,
            class_weight=self.class_weight,
            giou=self.key == "boxes",
            iou_eps=self.iou_eps,
            num_boxes=num_boxes,
            status=status,
        )
        if masks is not None and self.point_loss is not None:
            real_pairs = query_of_target
            if first.given_pairs is not None:
                real_pairs = real_pairs.masked_fill(targets.padding()[:, None], -1)
            mask_terms = masks.summed_losses(real_pairs) / num_boxes
        pairs = Pairs(targets, query_of_target, num_boxes)
        return ScoredStack(layers, logits, coords, loss, query_of_target, pairs, status, cost, mask_terms)

    def _mask_stack(self, layers: list[Layer], targets: Targets) -> MaskStack | None:
        given_pairs = layers[0].given_pairs
        has_cost = self.matcher.matches_masks and given_pairs is None
        if not has_cost and self.point_loss is None:
            return None
        masks = [required_masks(layer.masks, layer.logits) for layer in layers]
        groups = self.matcher.groups if given_pairs is None else given_pairs.shape[1]
        return MaskStack(masks, targets, groups, self.matcher if has_cost else None, self.point_loss)

    def _score_boxes_on_union(self, stacks: Sequence[ScoredStack], targets: Targets) -> None:
        queries = stacks[0].coords.shape[2]
        if self.matcher.groups != 1 or any([stack.coords.shape[2] != queries for stack in stacks]):
            raise ValueError("union matching needs one group of queries, of the same size in every matched layer")
        own_pairs = torch.cat([stack.query_of_target[:, :, 0] for stack in stacks])
        one_class = dataclasses.replace(targets, labels=torch.zeros_like(targets.labels))
        repeated, union = union_of_layers(own_pairs, one_class, queries)
        counts = (union >= 0).sum(1)
        num_boxes = mean_num_boxes(counts) if self.averages_over_ranks else local_num_boxes(counts)
        for stack in stacks:
            stack.pairs = Pairs(repeated, union[None, :, None].expand(len(stack.layers), -1, -1, -1), num_boxes)
            # One column of logits is the least that the op takes. Its class loss is not used.
            boxes_only = ops.set_loss(
                stack.logits.detach()[..., :1],
                stack.coords,
                repeated,
                stack.pairs.query_of_target,
                class_loss="focal",
                iou_eps=self.iou_eps,
                num_boxes=num_boxes,
            )
            stack.loss.terms = torch.cat([stack.loss.terms[:1], boxes_only.terms[1:]])


def _score_edges(localisation: Localisation, stacks: Sequence[ScoredStack]) -> None:
    """The ordinary queries' stack comes before the denoising queries'."""
    matched_share = None
    for stack in stacks:
        places = [place for place, layer in enumerate(stack.layers) if layer.edges]
        if not places:
            continue
        edges = [layer.edges for layer in stack.layers if layer.edges]
        boxes = torch.stack([stack.layers[place].coords.detach() for place in places])
        query_of_target = torch.stack([stack.pairs.query_of_target[place] for place in places])
        pairs = stack.pairs._replace(query_of_target=query_of_target)
        stack.localisation, share = localisation.losses(edges, boxes, pairs, matched_share)
        if stack.cost is not None and not localisation.recounts_denoising:
            matched_share = share


def mean_num_boxes(counts: Tensor, groups: int = 1) -> Tensor:
    """Returns `groups` times the number of targets, averaged over ranks and at least 1, without leaving the device."""
    total = counts.expand(groups, -1).sum(dtype=torch.float32)
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        dist.all_reduce(total)
        total = total / dist.get_world_size()
    return total.clamp(min=1)


def local_num_boxes(counts: Tensor) -> Tensor:
    """Returns this rank's number of targets, and at least 1."""
    return counts.sum(dtype=torch.float32).clamp(min=1)

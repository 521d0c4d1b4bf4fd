"""The one route from predictions to set losses. `SetCriterion` and the adapters of `patch` only translate names."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fastdetr import ops
from fastdetr.losses.matcher import HungarianMatcher, required_masks
from fastdetr.losses.point_masks import MaskStack, PointLoss
from fastdetr.losses.scalars import separate_scalars
from fastdetr.reference.class_loss import ClassLoss
from fastdetr.runtime.constants import constant
from fastdetr.structures.results import Assignment, Indices, SetLoss
from fastdetr.structures.targets import Targets

Losses = dict[str, Tensor]
# RT-DETR and its successors name the class loss in `losses`, and in its key.
NAMED_CLASS_LOSSES = {"vfl": "varifocal", "mal": "mal", "focal": "focal"}


@dataclass
class Layer:
    """One set of predictions: a decoder layer's, the encoder's proposals, or a layer's denoising queries.

    Attributes:
        suffix: What its losses' keys end with, such as "_3" or "_enc".
        logits: [B, Q, C].
        coords: [B, Q, 4].
        given_pairs: `query_of_target` [B, G, T] for denoising queries, which need no matching. Their losses are
            divided by G as well.
        class_agnostic: Whether every target counts as class 0.
        masks: Logits [B, Q, h, w], for point-sampled mask costs and losses.
    """

    suffix: str
    logits: Tensor
    coords: Tensor
    given_pairs: Tensor | None = None
    class_agnostic: bool = False
    masks: Tensor | None = None

    def stacks_with(self, other: "Layer") -> bool:
        """Whether one launch can score both."""
        return (
            self.logits.shape == other.logits.shape
            and self.given_pairs is other.given_pairs
            and self.class_agnostic == other.class_agnostic
        )


class LossNames(NamedTuple):
    """The key of each value, before a layer's suffix. None leaves that value out."""

    class_loss: str | None = "loss_ce"
    l1: str | None = "loss_bbox"
    giou: str | None = "loss_giou"
    class_error: str | None = None  # only for the layer without a suffix
    cardinality_error: str | None = None
    mask: str = "loss_mask"  # only with a point loss, like the next
    dice: str = "loss_dice"

    @classmethod
    def of(cls, losses: Sequence[str]) -> "LossNames":
        """The keys that a criterion's list of `losses` asks for."""
        named = [f"loss_{name}" for name in losses if name in NAMED_CLASS_LOSSES]
        names = cls(class_loss=named[0] if named else None, l1=None, giou=None)
        if "labels" in losses:
            names = names._replace(class_loss="loss_ce", class_error="class_error")
        if "boxes" in losses:
            names = names._replace(l1="loss_bbox", giou="loss_giou")
        if "lines" in losses:
            names = names._replace(l1="loss_line")
        if "cardinality" in losses:
            names = names._replace(cardinality_error="cardinality_error")
        return names


@dataclass
class ScoredStack:
    """L layers that were scored together.

    Attributes:
        layers: In the order of the first dimension of all the tensors.
        loss: The unweighted losses and logging values.
        query_of_target: [L, B, G, T].
        status: The solver's, [L, B, G]; None where the pairs were given, like the next.
        cost: [L, B, G, Q / G, T].
        mask_terms: The unweighted cross-entropy and Dice losses [L, 2], if there is a point loss.
    """

    layers: list[Layer]
    loss: SetLoss
    query_of_target: Tensor
    status: Tensor | None = None
    cost: Tensor | None = None
    mask_terms: Tensor | None = None

    def index_pairs(self, place: int, counts: Sequence[int]) -> Indices:
        """Returns the pairs of the layer at `place` as a matcher would, given each image's number of targets."""
        if self.cost is None or self.status is None:
            return given_index_pairs(self.layers[place], counts)
        return ops.index_pairs(Assignment(self.query_of_target[place], self.status[place]), self.cost[place], counts)

    def named(self, names: LossNames, weights: Mapping[str, float] | None = None) -> Losses:
        """Returns each layer's values by name and suffix. `weights` multiply the losses, by name without suffix."""
        term_names = [names.class_loss, names.l1, names.giou]
        terms = self.loss.terms
        if self.mask_terms is not None:
            term_names += [names.mask, names.dice]
            terms = torch.cat([terms, self.mask_terms.T])
        if weights is not None:
            factors = tuple([float(weights[name]) if name else 0.0 for name in term_names])
            terms = terms * constant(factors, terms.device)[:, None]
        values = separate_scalars(terms.T)
        cardinality_errors = self.loss.cardinality_error.unbind()
        losses = {}
        for place, layer in enumerate(self.layers):
            for row, name in enumerate(term_names):
                if name:
                    losses[name + layer.suffix] = values[len(term_names) * place + row]
            if names.class_error and not layer.suffix:
                losses[names.class_error] = self.loss.class_error[place]
            if names.cardinality_error:
                losses[names.cardinality_error + layer.suffix] = cardinality_errors[place]
        return losses


@dataclass
class LossCore:
    """Matches and scores any number of layers, in a few launches for each stack of layers that are alike.

    Attributes:
        matcher: Gives the cost and solves it.
        class_loss: The classification loss.
        class_weight: [C], for the softmax losses.
        key: "boxes", "lines", or "masks" for neither.
        point_loss: The mask losses, if every layer has them.
    """

    matcher: HungarianMatcher
    class_loss: ClassLoss
    class_weight: Tensor | None = None
    key: str = "boxes"
    point_loss: PointLoss | None = None

    def score(self, layers: Sequence[Layer], targets: Targets, num_boxes: Tensor | float) -> list[ScoredStack]:
        """Scores the layers against the targets. `num_boxes` is what a matched layer's sums are divided by."""
        return [self.score_stack(stack, targets, num_boxes) for stack in stacks_of(layers)]

    def score_stack(self, layers: list[Layer], targets: Targets, num_boxes: Tensor | float) -> ScoredStack:
        """Scores layers that all stack with each other."""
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
            num_boxes=num_boxes,
            status=status,
        )
        if masks is not None and self.point_loss is not None:
            pairs = query_of_target
            if first.given_pairs is not None:
                pairs = pairs.masked_fill(targets.padding()[:, None], -1)
            mask_terms = masks.summed_losses(pairs) / num_boxes
        return ScoredStack(layers, loss, query_of_target, status, cost, mask_terms)

    def _mask_stack(self, layers: list[Layer], targets: Targets) -> MaskStack | None:
        given_pairs = layers[0].given_pairs
        has_cost = self.matcher.matches_masks and given_pairs is None
        if not has_cost and self.point_loss is None:
            return None
        masks = [required_masks(layer.masks, layer.logits) for layer in layers]
        groups = self.matcher.groups if given_pairs is None else given_pairs.shape[1]
        return MaskStack(masks, targets, groups, self.matcher if has_cost else None, self.point_loss)


def stacks_of(layers: Sequence[Layer]) -> list[list[Layer]]:
    """Sorts layers into lists that one launch can score, keeping their order."""
    stacks: list[list[Layer]] = []
    for layer in layers:
        alike = [stack for stack in stacks if stack[0].stacks_with(layer)]
        if alike:
            alike[0].append(layer)
        else:
            stacks.append([layer])
    return stacks


def given_index_pairs(layer: Layer, counts: Sequence[int]) -> Indices:
    """Returns a denoising layer's pairs as a matcher would, group after group."""
    assert layer.given_pairs is not None
    groups = layer.given_pairs.shape[1]
    device = layer.given_pairs.device
    first_query = torch.arange(groups, device=device)[:, None] * (layer.logits.shape[1] // groups)
    queries = layer.given_pairs + first_query
    slots = torch.arange(queries.shape[2], device=device).expand(groups, -1)
    return [(queries[image, :, :count].flatten(), slots[:, :count].flatten()) for image, count in enumerate(counts)]


def mean_num_boxes(counts: Tensor, groups: int = 1) -> Tensor:
    """Returns `groups` times the number of targets, averaged over ranks and at least 1, without leaving the device."""
    total = counts.expand(groups, -1).sum(dtype=torch.float32)
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        dist.all_reduce(total)
        total = total / dist.get_world_size()
    return total.clamp(min=1)

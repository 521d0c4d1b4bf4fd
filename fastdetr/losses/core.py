"""The one route from predictions to set losses. `SetCriterion` and the adapters of `patch` only translate names."""

import dataclasses
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fastdetr import ops
from fastdetr.losses.localisation import Edges, Localisation
from fastdetr.losses.matcher import HungarianMatcher, required_masks
from fastdetr.losses.pairs import Pairs, union_of_layers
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
        edges: D-FINE's distributions over the boxes' edges.
    """

    suffix: str
    logits: Tensor
    coords: Tensor
    given_pairs: Tensor | None = None
    class_agnostic: bool = False
    masks: Tensor | None = None
    edges: Edges | None = None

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
    mask: str | None = "loss_mask"  # only with a point loss, like the next
    dice: str | None = "loss_dice"
    fgl: str | None = None
    ddf: str | None = None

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
        if "local" in losses:
            names = names._replace(fgl="loss_fgl", ddf="loss_ddf")
        return names

    def only(self, kept: Container[str]) -> "LossNames":
        """Leaves out every other key."""
        return LossNames(*[name if name is not None and name in kept else None for name in self])


@dataclass
class ScoredStack:
    """L layers that were scored together.

    Attributes:
        layers: In the order of the first dimension of all the tensors.
        logits: [L, B, Q, C].
        coords: [L, B, Q, 4].
        loss: The unweighted losses and logging values.
        query_of_target: Each layer's own pairs, [L, B, G, T].
        pairs: Those of the box losses: the same, or under union matching the union.
        status: The solver's, [L, B, G]; None where the pairs were given, like the next.
        cost: [L, B, G, Q / G, T].
        mask_terms: The unweighted cross-entropy and Dice losses [L, 2], if there is a point loss.
        localisation: FGL and DDF as [2, L'], for the layers that have edges.
    """

    layers: list[Layer]
    logits: Tensor
    coords: Tensor
    loss: SetLoss
    query_of_target: Tensor
    pairs: Pairs
    status: Tensor | None = None
    cost: Tensor | None = None
    mask_terms: Tensor | None = None
    localisation: Tensor | None = None

    def index_pairs(self, place: int, counts: Sequence[int]) -> Indices:
        """Returns the pairs of the layer at `place` as a matcher would, given each image's number of targets."""
        if self.cost is None or self.status is None:
            return given_index_pairs(self.layers[place], counts)
        return ops.index_pairs(Assignment(self.query_of_target[place], self.status[place]), self.cost[place], counts)

    def named(self, names: LossNames, weights: Mapping[str, float] | None = None) -> Losses:
        """Returns each layer's values by name and suffix. `weights` multiply the losses, by name without suffix."""
        losses = _named_rows(self.loss.terms, (names.class_loss, names.l1, names.giou), self.layers, weights)
        if self.mask_terms is not None:
            losses.update(_named_rows(self.mask_terms.T, (names.mask, names.dice), self.layers, weights))
        if self.localisation is not None:
            with_edges = [layer for layer in self.layers if layer.edges]
            losses.update(_named_rows(self.localisation, (names.fgl, names.ddf), with_edges, weights))
            for layer in with_edges:
                if names.ddf and layer.edges and layer.edges.teacher is None:
                    del losses[names.ddf + layer.suffix]
        if names.class_error and not self.layers[0].suffix:
            losses[names.class_error] = self.loss.class_error[0]
        if names.cardinality_error:
            losses.update(self.by_layer(names.cardinality_error, self.loss.cardinality_error))
        return losses

    def by_layer(self, name: str, values: Tensor) -> Losses:
        """Names each of L logging values by its layer's suffix."""
        return {name + layer.suffix: value for layer, value in zip(self.layers, values.unbind(), strict=True)}


def _named_rows(
    terms: Tensor, names: Sequence[str | None], layers: Sequence[Layer], weights: Mapping[str, float] | None
) -> Losses:
    """Splits terms [names, layers] into scalars."""
    if weights is not None:
        factors = tuple([float(weights[name]) if name else 0.0 for name in names])
        terms = terms * constant(factors, terms.device)[:, None]
    keys = [name and name + layer.suffix for layer in layers for name in names]
    return {key: value for key, value in zip(keys, separate_scalars(terms.T), strict=True) if key}


def named_losses(stacks: Sequence[ScoredStack], names: LossNames, weights: Mapping[str, float] | None = None) -> Losses:
    """Returns the values of all the stacks, as `ScoredStack.named` does for one."""
    return {key: value for stack in stacks for key, value in stack.named(names, weights).items()}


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


def local_num_boxes(counts: Tensor) -> Tensor:
    """Returns this rank's number of targets, and at least 1."""
    return counts.sum(dtype=torch.float32).clamp(min=1)

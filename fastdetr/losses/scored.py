"""What the loss core returns, and how its values get their names."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from fastdetr import ops
from fastdetr.losses.layers import Layer, given_index_pairs
from fastdetr.losses.pairs import Pairs
from fastdetr.losses.scalars import separate_scalars, weight_vector
from fastdetr.structures.results import Assignment, Indices, SetLoss

Losses = dict[str, Tensor]
# RT-DETR and its successors name the class loss in `losses`, and in its key.
NAMED_CLASS_LOSSES = {"vfl": "varifocal", "mal": "mal", "focal": "focal"}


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
    """Splits terms [names, layers] into scalars, and leaves out those whose name is None."""
    if weights is not None:
        factors = [weights[name] if name else 0.0 for name in names]
        terms = terms * weight_vector(factors, terms.device)[:, None]
    scalars = separate_scalars(terms.T)
    losses = {}
    for place, layer in enumerate(layers):
        for row, name in enumerate(names):
            if name:
                losses[name + layer.suffix] = scalars[place * len(names) + row]
    return losses


def named_losses(stacks: Sequence[ScoredStack], names: LossNames, weights: Mapping[str, float] | None = None) -> Losses:
    """Returns the values of all the stacks, as `ScoredStack.named` does for one."""
    return {key: value for stack in stacks for key, value in stack.named(names, weights).items()}

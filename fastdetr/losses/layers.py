"""What the loss core is given: layers of predictions, which it scores in stacks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdetr.losses.localisation import Edges
from fastdetr.structures.results import Indices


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

"""What the matching ops return."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

# Per image, the matched queries and their targets: the form in which DETR's own matcher gives its pairs.
Indices = list[tuple[Tensor, Tensor]]


class Assignment(NamedTuple):
    """The solution of a batch [...] of assignment problems with up to T targets each."""

    query_of_target: Tensor  # int64 [..., T]; -1 for padding, the unmatched, and all of a failed problem
    status: Tensor  # int32 [...]: 0 solved, 1 NaN or -inf cost, 2 infeasible, 3 num_targets out of range


class PairLosses(NamedTuple):
    """Each pair's own values, unweighted and differentiable, in the shape of `query_of_target`.

    They are zero where a target has no query.
    """

    matched: Tensor  # boolean
    class_loss: Tensor  # of the matched query, over all its classes
    l1: Tensor
    giou_loss: Tensor  # 1 - GIoU
    iou: Tensor


@dataclass
class SetLoss:
    """Unweighted results per layer, kept stacked so that their backward pass is one launch."""

    terms: Tensor  # fp32 [3, ...]: class, L1 and GIoU losses
    metrics: Tensor  # fp32 [2, ...], without gradient: class error and cardinality error
    pairs: PairLosses | None = None  # if they were asked for

    @property
    def loss_ce(self) -> Tensor:
        """The class loss, of whichever kind."""
        return self.terms[0]

    @property
    def loss_bbox(self) -> Tensor:
        """The L1 loss."""
        return self.terms[1]

    @property
    def loss_giou(self) -> Tensor:
        """The GIoU loss."""
        return self.terms[2]

    @property
    def class_error(self) -> Tensor:
        """The percentage of matched queries whose top class is wrong."""
        return self.metrics[0]

    @property
    def cardinality_error(self) -> Tensor:
        """The mean absolute error in the number of objects per image."""
        return self.metrics[1]

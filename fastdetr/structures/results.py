"""What the matching ops return."""

from typing import NamedTuple

from torch import Tensor


class Assignment(NamedTuple):
    query_of_target: Tensor  # int64 [..., T]; -1 for padding, the unmatched, and all of a failed problem
    status: Tensor  # int32 [...]: 0 solved, 1 NaN or -inf cost, 2 infeasible, 3 num_targets out of range


class SetLoss(NamedTuple):
    """Unweighted results per layer, kept stacked so that their backward pass is one launch."""

    terms: Tensor  # fp32 [3, ...]: class, L1 and GIoU losses
    metrics: Tensor  # fp32 [2, ...], without gradient: class error and cardinality error

    @property
    def loss_ce(self) -> Tensor:
        return self.terms[0]

    @property
    def loss_bbox(self) -> Tensor:
        return self.terms[1]

    @property
    def loss_giou(self) -> Tensor:
        return self.terms[2]

    @property
    def class_error(self) -> Tensor:
        return self.metrics[0]

    @property
    def cardinality_error(self) -> Tensor:
        return self.metrics[1]

"""The matching cost of all layers and images in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from fastdetr.reference.match_cost import Inputs

from .boxes import iou_and_giou, l1_distance, load_coords
from .class_loss import power, softmax_terms
from .launching import ceil_div, contiguous
from .tiling import tiling


@triton.jit(do_not_specialize=["images", "queries", "classes", "capacity"])
def match_cost_kernel(
    Logits: tl.tensor, Coords: tl.tensor, Labels: tl.tensor, TargetCoords: tl.tensor, Counts: tl.tensor,
    Cost: tl.tensor, images: tl.tensor, queries: tl.tensor, classes: tl.tensor, capacity: tl.tensor,
    cost_class: tl.tensor, cost_l1: tl.tensor, cost_giou: tl.tensor, alpha: tl.tensor, gamma: tl.tensor,
    iou_eps: tl.tensor,
    FOCAL: tl.constexpr, GIOU: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes BLOCK_Q queries of one layer and image over that image's real targets.

    Tiles are [target, query], as Cost is stored: the solver reads a target's costs as one row.
    """
    blocks = tl.cdiv(queries, BLOCK_Q)
    problem = (tl.program_id(0) // blocks).to(tl.int64)
    image = problem % images
    query = tl.program_id(0) % blocks * BLOCK_Q + tl.arange(0, BLOCK_Q)
    inside = query < queries
    count = tl.minimum(tl.maximum(tl.load(Counts + image), 0), capacity).to(tl.int32)

    rows = Logits + (problem * queries + query) * classes
    if not FOCAL:
        highest, total = softmax_terms(rows, inside, classes, BLOCK_C)
    source = load_coords(Coords + (problem * queries + query[None, :]) * 4, inside[None, :])
    Cost += problem * capacity * queries + query[None, :]

    for first in range(0, count, BLOCK_T):
        target = first + tl.arange(0, BLOCK_T)[:, None]
        real = target < count
        label = tl.load(Labels + image * capacity + target, real, 0)
        known = (label >= 0) & (label < classes)
        logit = tl.load(rows[None, :] + label, known & inside[None, :], float("nan")).to(tl.float32)
        if FOCAL:
            p, not_p = tl.sigmoid(logit), tl.sigmoid(-logit)
            cost = (1 - alpha) * power(p, gamma) * tl.log(not_p + 1e-8) - alpha * power(not_p, gamma) * tl.log(p + 1e-8)
        else:
            cost = -tl.exp(logit - highest[None, :]) * (1 / total)[None, :]
        truth = load_coords(TargetCoords + (image * capacity + target) * 4, real)
        cost = cost_class * cost + cost_l1 * l1_distance(source, truth)
        if GIOU:
            cost -= cost_giou * iou_and_giou(source, truth, iou_eps)[1]
        tl.store(Cost + target * queries, tl.where(real, cost, 0.0), (target < capacity) & inside[None, :])

    for first in range(tl.cdiv(count, BLOCK_T) * BLOCK_T, capacity, BLOCK_T):
        padding = first + tl.arange(0, BLOCK_T)[:, None]
        tl.store(Cost + padding * queries, 0.0, (padding < capacity) & inside[None, :])


def forward(inputs: Inputs, cost: Tensor) -> None:
    """Fills the costs [L, B, T, Q]."""
    layers, images, queries, classes = inputs.logits.shape
    capacity = inputs.labels.shape[1]
    options = tiling("match_cost", cost.device)
    tensors = contiguous(inputs.logits, inputs.coords, inputs.labels, inputs.target_coords, inputs.counts)
    match_cost_kernel[(layers * images * ceil_div(queries, options["BLOCK_Q"]),)](
        *tensors, cost, images, queries, classes, capacity,
        inputs.cost_class, inputs.cost_l1, inputs.cost_giou, inputs.alpha, inputs.gamma, inputs.iou_eps,
        FOCAL=inputs.focal, GIOU=inputs.cost_giou != 0, **options,
    )  # fmt: skip

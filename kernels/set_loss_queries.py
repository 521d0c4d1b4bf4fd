"""The set loss's passes over the predictions. One program takes BLOCK_Q queries of one group."""

import triton
import triton.language as tl

from .boxes import giou_gradient, iou_and_giou, l1_distance, load_coords, sign
from .class_loss import load_logits, sigmoid_loss, softmax_loss, softmax_terms

# What each program adds up, in the order of a row of Sums.
CLASS, WEIGHT, L1, GIOU_LOSS, MATCHED, RIGHT, OBJECTS, FAULTS = (tl.constexpr(index) for index in range(8))
SUMS = tl.constexpr(8)
_SIZES = ["images", "groups", "group_size", "classes", "capacity"]


@triton.jit
def _matched_queries(
    Labels: tl.tensor, TargetCoords: tl.tensor, Counts: tl.tensor, QueryOfTarget: tl.tensor,
    images: tl.tensor, groups: tl.tensor, group_size: tl.tensor, capacity: tl.tensor, object_classes: tl.tensor,
    BLOCK_Q: tl.constexpr, BLOCK_T: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """This program's problem and rows; and each row's label (-1 for none), true coordinates, place among the
    pairs, and whether the pairs name it twice or name a query that does not exist.

    Searching the image's few targets for these queries is cheaper than a launch that scatters them.
    """
    blocks = tl.cdiv(group_size, BLOCK_Q)
    problem = (tl.program_id(0) // blocks).to(tl.int64)
    image = problem // groups % images
    query = tl.program_id(0) % blocks * BLOCK_Q + tl.arange(0, BLOCK_Q)
    inside = query < group_size
    count = tl.minimum(tl.load(Counts + image), capacity).to(tl.int32)
    target_of_query = tl.full([BLOCK_Q], -1, tl.int32)
    mentions = tl.zeros([BLOCK_Q], tl.int32)
    for first in range(0, count, BLOCK_T):
        target = first + tl.arange(0, BLOCK_T)[None, :]
        chosen = tl.load(QueryOfTarget + problem * capacity + target, target < count, -1)
        is_chosen = chosen == query[:, None]
        target_of_query = tl.maximum(target_of_query, tl.max(tl.where(is_chosen, target, -1), 1))
        mentions += tl.sum(tl.where(chosen >= group_size, 2, is_chosen.to(tl.int32)), 1)
    matched = inside & (target_of_query >= 0)
    index = image * capacity + target_of_query
    label = tl.minimum(tl.maximum(tl.load(Labels + index, matched, 0), 0), object_classes - 1).to(tl.int32)
    truth = load_coords(TargetCoords + index * 4, matched)
    row = problem * group_size + query
    return problem, row, inside, tl.where(matched, label, -1), truth, problem * capacity + target_of_query, mentions > 1


@triton.jit
def _quality(
    ClassTargets: tl.tensor, pair: tl.tensor, matched: tl.tensor, iou: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    """What a sigmoid loss's target is made from, as a column."""
    quality = iou
    if ClassTargets is not None:
        quality = tl.load(ClassTargets + pair, matched, 0.0)
    elif KIND == "focal":
        quality = tl.full(iou.shape, 1.0, tl.float32)
    return quality[:, None]


@triton.jit
def _pair_weight(PairWeights: tl.tensor, pair: tl.tensor, matched: tl.tensor) -> tl.tensor:
    weight = tl.full(matched.shape, 1.0, tl.float32)
    if PairWeights is not None:
        weight = tl.load(PairWeights + pair, matched, 0.0)
    return weight


@triton.jit
def _is_not_finite(values: tl.tensor) -> tl.tensor:
    return ~(tl.abs(values) < float("inf"))


@triton.jit
def _put(sums: tl.tensor, INDEX: tl.constexpr, values: tl.tensor, counted: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, SUMS)[None, :] == INDEX, tl.where(counted, values, 0.0)[:, None], sums)


@triton.jit(do_not_specialize=_SIZES)
def set_loss_forward(
    Logits: tl.tensor, Coords: tl.tensor, Labels: tl.tensor, TargetCoords: tl.tensor, Counts: tl.tensor,
    QueryOfTarget: tl.tensor, ClassWeight: tl.tensor, PairWeights: tl.tensor, ClassTargets: tl.tensor,
    images: tl.tensor, groups: tl.tensor, group_size: tl.tensor, classes: tl.tensor,
    capacity: tl.tensor, alpha: tl.tensor, gamma: tl.tensor, iou_eps: tl.tensor,
    Status: tl.tensor, Sums: tl.tensor,
    KIND: tl.constexpr, GIOU: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """Writes one row of Sums per program. ClassWeight is given for the softmax losses alone."""
    object_classes = classes - (ClassWeight is not None)
    problem, row, inside, label, truth, pair, has_bad_pair = _matched_queries(
        Labels, TargetCoords, Counts, QueryOfTarget, images, groups, group_size, capacity, object_classes,
        BLOCK_Q, BLOCK_T,
    )  # fmt: skip
    matched = label >= 0
    ones = tl.full([BLOCK_Q], 1.0, tl.float32)
    pair_weight = _pair_weight(PairWeights, pair, matched)
    source = load_coords(Coords + row * 4, inside)
    distance = l1_distance(source, truth)
    sums = _put(tl.zeros([BLOCK_Q, SUMS], tl.float32), L1, pair_weight * distance, matched)
    iou = ones
    if GIOU:
        iou, giou = iou_and_giou(source, truth, iou_eps)
        sums = _put(sums, GIOU_LOSS, pair_weight * (1 - giou), matched)

    rows = Logits + row * classes
    quality = _quality(ClassTargets, pair, matched, iou, KIND)
    faults = (_is_not_finite(distance) | has_bad_pair).to(tl.float32)
    best = tl.full([BLOCK_Q], -float("inf"), tl.float32)
    loss = tl.zeros([BLOCK_Q], tl.float32)
    for first in range(0, classes, BLOCK_C):
        logits, column, exists = load_logits(rows, inside, first, classes, BLOCK_C)
        faults += tl.sum(_is_not_finite(logits).to(tl.float32), 1)
        best = tl.maximum(best, tl.max(tl.where(column < object_classes, logits, -float("inf")), 1))
        if ClassWeight is None:
            losses = sigmoid_loss(logits, column == label[:, None], quality, alpha, gamma, KIND)[0]
            loss += tl.sum(tl.where(exists, losses, 0.0), 1)

    own_class = tl.where(matched, label, classes - 1)
    own_logit = tl.load(rows + own_class, inside, 0.0).to(tl.float32)
    if ClassWeight is None:
        highest, is_object = best, best > 0
    else:
        highest, total = softmax_terms(rows, inside, classes, BLOCK_C)
        weight = tl.load(ClassWeight + own_class)
        loss = weight * softmax_loss(highest - own_logit + tl.log(total), gamma, KIND)[0]
        sums = _put(sums, WEIGHT, weight if KIND == "cross_entropy" else ones, inside)
        is_object = best >= highest
    if Status is not None:
        faults += (tl.load(Status + problem) != 0).to(tl.float32)

    sums = _put(sums, CLASS, loss, inside)
    sums = _put(sums, MATCHED, ones, matched)
    sums = _put(sums, RIGHT, ones, matched & (own_logit >= highest))
    sums = _put(sums, OBJECTS, ones, inside & is_object)
    sums = _put(sums, FAULTS, faults, inside)
    tl.store(Sums + tl.program_id(0) * SUMS + tl.arange(0, SUMS), tl.sum(sums, 0))


@triton.jit(do_not_specialize=[*_SIZES, "layers"])
def set_loss_backward(
    Logits: tl.tensor, Coords: tl.tensor, Labels: tl.tensor, TargetCoords: tl.tensor, Counts: tl.tensor,
    QueryOfTarget: tl.tensor, ClassWeight: tl.tensor, PairWeights: tl.tensor, ClassTargets: tl.tensor,
    images: tl.tensor, groups: tl.tensor, group_size: tl.tensor, classes: tl.tensor,
    capacity: tl.tensor, alpha: tl.tensor, gamma: tl.tensor, iou_eps: tl.tensor,
    GradTerms: tl.tensor, Scales: tl.tensor, GradLogits: tl.tensor, GradCoords: tl.tensor, layers: tl.tensor,
    KIND: tl.constexpr, GIOU: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """Scales [2, L] holds the class and box normalisers' reciprocals. They are NaN for a faulty layer."""
    problem, row, inside, label, truth, pair, _has_bad_pair = _matched_queries(
        Labels, TargetCoords, Counts, QueryOfTarget, images, groups, group_size, capacity,
        classes - (ClassWeight is not None), BLOCK_Q, BLOCK_T,
    )  # fmt: skip
    layer = problem // groups // images
    matched = label >= 0
    source = load_coords(Coords + row * 4, inside)
    pair_weight = _pair_weight(PairWeights, pair, matched)
    by_l1 = tl.load(GradTerms + layers + layer) * pair_weight
    by_giou = tl.load(GradTerms + 2 * layers + layer) * pair_weight
    iou = tl.full([BLOCK_Q], 1.0, tl.float32)
    if GIOU:
        iou = iou_and_giou(source, truth, iou_eps)[0]
        giou_slopes = giou_gradient(source, truth, iou_eps)
    for axis in tl.static_range(4):
        slope = by_l1 * sign(source[axis] - truth[axis])
        if GIOU:
            slope -= by_giou * giou_slopes[axis]
        tl.store(GradCoords + row * 4 + axis, tl.where(matched, slope, 0.0) * tl.load(Scales + layers + layer), inside)

    rows = Logits + row * classes
    quality = _quality(ClassTargets, pair, matched, iou, KIND)
    factor = tl.full([BLOCK_Q], 1.0, tl.float32) * tl.load(GradTerms + layer) * tl.load(Scales + layer)
    if ClassWeight is not None:
        label = tl.where(matched, label, classes - 1)
        highest, total = softmax_terms(rows, inside, classes, BLOCK_C)
        negative_log_likelihood = highest - tl.load(rows + label, inside, 0.0).to(tl.float32) + tl.log(total)
        factor *= tl.load(ClassWeight + label) * softmax_loss(negative_log_likelihood, gamma, KIND)[1]
    for first in range(0, classes, BLOCK_C):
        logits, column, exists = load_logits(rows, inside, first, classes, BLOCK_C)
        is_label = column == label[:, None]
        if ClassWeight is None:
            slopes = sigmoid_loss(logits, is_label, quality, alpha, gamma, KIND)[1]
        else:
            slopes = tl.exp(logits - highest[:, None]) * (1 / total)[:, None] - is_label.to(tl.float32)
        tl.store(GradLogits + row[:, None] * classes + column, slopes * factor[:, None], exists)

"""Classification formulas on tiles. Each loss returns its value and its derivative."""

import triton
import triton.language as tl


@triton.jit
def load_logits(
    rows: tl.tensor, inside: tl.tensor, first: tl.tensor, classes: tl.tensor, BLOCK_C: tl.constexpr
) -> tl.tuple:
    """A [row, class] tile in fp32 with zeros outside, its class indices, and which entries exist."""
    column = first + tl.arange(0, BLOCK_C)[None, :]
    exists = inside[:, None] & (column < classes)
    return tl.load(rows[:, None] + column, exists, 0.0).to(tl.float32), column, exists


@triton.jit
def softmax_terms(rows: tl.tensor, inside: tl.tensor, classes: tl.tensor, BLOCK_C: tl.constexpr) -> tl.tuple:
    """Each row's highest logit and its sum of exp(logit - highest), apart so that neither rounds the other."""
    highest = tl.full(rows.shape, -3e38, tl.float32)
    total = tl.zeros(rows.shape, tl.float32)
    for first in range(0, classes, BLOCK_C):
        logits, column, _ = load_logits(rows, inside, first, classes, BLOCK_C)
        logits = tl.where(column < classes, logits, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(logits, 1))
        total = total * tl.exp(highest - new_highest) + tl.sum(tl.exp(logits - new_highest[:, None]), 1)
        highest = new_highest
    return highest, total


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """For a base in [0, 1]."""
    return tl.exp2(exponent * tl.log2(tl.maximum(base, 1e-37)))


@triton.jit
def softmax_loss(negative_log_likelihood: tl.tensor, gamma: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """The derivative is by the negative log-likelihood of the right class."""
    loss = negative_log_likelihood
    slope = tl.full(loss.shape, 1.0, tl.float32)
    if KIND == "softmax_focal":
        p = tl.exp(-negative_log_likelihood)
        focus = power(1 - p, gamma)
        loss = focus * negative_log_likelihood
        slope = focus + gamma * power(1 - p, gamma - 1) * p * negative_log_likelihood
    return loss, slope


@triton.jit
def sigmoid_loss(
    logits: tl.tensor, is_label: tl.tensor, quality: tl.tensor, alpha: tl.tensor, gamma: tl.tensor, KIND: tl.constexpr
) -> tl.tuple:
    """As in fastdetr/reference/class_loss.py: a weight times the cross-entropy towards a target."""
    tail = tl.exp(-tl.abs(logits))
    log_tail = tl.log(1 + tail)
    larger = 1 / (1 + tail)
    p = tl.where(logits >= 0, larger, tail * larger)
    not_p = tl.where(logits >= 0, tail * larger, larger)
    log_p = tl.minimum(logits, 0.0) - log_tail
    log_not_p = -tl.maximum(logits, 0.0) - log_tail

    target = quality
    if KIND == "mal":
        target = power(quality, gamma)
    if KIND == "iou_bce":
        target = tl.maximum(tl.exp(alpha * log_p) * power(quality, 1 - alpha), 0.01)
    target = tl.where(is_label, target, 0.0)
    cross_entropy = -target * log_p - (1 - target) * log_not_p

    # The weight's slope, as a share of the weight. Varifocal and MAL hold their weights constant.
    growth = 0.0
    if KIND == "focal":
        error = tl.maximum(p * (1 - target) + not_p * target, 1e-37)
        weight = (alpha * target + (1 - alpha) * (1 - target)) * power(error, gamma)
        growth = gamma * (1 - 2 * target) * p * not_p / error
    elif KIND == "iou_bce":
        weight = tl.where(is_label, 1.0, tl.exp(gamma * log_p))
        growth = tl.where(is_label, 0.0, gamma * not_p)
    elif KIND == "mal":
        weight = tl.where(is_label, 1.0, alpha * tl.exp(gamma * log_p))
    else:
        weight = tl.where(is_label, quality, alpha * tl.exp(gamma * log_p))
        if KIND == "varifocal_undetached":
            growth = tl.where(is_label, 0.0, gamma * not_p)
    return weight * cross_entropy, weight * (p * (1 - target) - not_p * target + growth * cross_entropy)

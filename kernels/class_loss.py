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
def softmax_loss(surprise: tl.tensor, gamma: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """`surprise` is -log p of the right class, and the derivative is by it."""
    loss, slope = surprise, tl.full(surprise.shape, 1.0, tl.float32)
    if KIND == "softmax_focal":
        p = tl.exp(-surprise)
        focus = power(1 - p, gamma)
        loss, slope = focus * surprise, focus + gamma * power(1 - p, gamma - 1) * p * surprise
    return loss, slope


@triton.jit
def sigmoid_loss(
    logits: tl.tensor, is_label: tl.tensor, iou: tl.tensor, alpha: tl.tensor, gamma: tl.tensor, KIND: tl.constexpr
) -> tl.tuple:
    tail = tl.exp(-tl.abs(logits))
    log_tail, larger = tl.log(1 + tail), 1 / (1 + tail)
    if KIND == "focal":
        # The positive class's loss is the negative one's, mirrored.
        logits = tl.where(is_label, -logits, logits)
    softplus = tl.maximum(logits, 0.0) + log_tail
    log_p = tl.minimum(logits, 0.0) - log_tail
    p, not_p = tl.where(logits >= 0, larger, tail * larger), tl.where(logits >= 0, tail * larger, larger)
    focus = tl.exp(gamma * log_p)
    loss, slope = focus * softplus, focus * (p + gamma * not_p * softplus)
    if KIND == "focal":
        loss, slope = loss * tl.where(is_label, alpha, 1 - alpha), slope * tl.where(is_label, -alpha, 1 - alpha)
    elif KIND == "varifocal":
        loss = tl.where(is_label, iou * (softplus - iou * logits), alpha * loss)
        slope = tl.where(is_label, iou * (p - iou), alpha * focus * p)
    else:
        goal = tl.maximum(tl.exp(alpha * log_p) * power(iou, 1 - alpha), 0.01)
        loss, slope = tl.where(is_label, softplus - goal * logits, loss), tl.where(is_label, p - goal, slope)
    return loss, slope

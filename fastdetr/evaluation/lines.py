"""Structural AP and F-score of line segments, on a 128 x 128 grid."""

from collections.abc import Sequence

import numpy as np

from fastdetr.data.split import Split
from fastdetr.evaluation.found import Curve, Found

THRESHOLDS = (5, 10, 15)
_GRID = 128


def _nearest(predicted: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each prediction's nearest true segment, and the squared endpoint distances in the better order."""
    if len(truth) == 0:
        return np.zeros(len(predicted), np.int64), np.full(len(predicted), np.inf)
    distances = np.minimum(*(((predicted[:, None] - order) ** 2).sum(2) for order in (truth, np.roll(truth, 2, 1))))
    return distances.argmin(1), distances.min(1)


def structural_ap(split: Split, found: Sequence[Found]) -> tuple[dict[str, float], list[Curve]]:
    nearest, distances, total = [], [], 0
    for index, own in enumerate(found):
        height, width = split.size(index)
        scale, truth = _GRID / np.array([width, height] * 2), split.coords[split.objects(index)]
        segment, distance = _nearest(own.coords * scale, truth * scale)
        nearest.append(segment + total)
        distances.append(distance)
        total += len(truth)
    order = np.argsort(-np.concatenate([own.scores for own in found]), kind="stable")
    segment, distance = np.concatenate(nearest)[order], np.concatenate(distances)[order]

    metrics, curves = {}, []
    for threshold in THRESHOLDS:
        close = np.flatnonzero(distance < threshold)
        ranks = (
            np.sort(close[np.unique(segment[close], return_index=True)[1]]) + 1
        )  # only the first to reach a segment is right
        hits = np.arange(1, len(ranks) + 1)
        recall, precision = hits / max(total, 1), hits / ranks
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        metrics[f"sAP{threshold}"] = float(envelope.sum() / total) if total else -1.0
        metrics[f"sF{threshold}"] = (
            float((2 * precision * recall / (precision + recall)).max(initial=0)) if total else -1.0
        )
        curves.append(Curve(f"sAP{threshold}", recall, envelope))
    return metrics, curves

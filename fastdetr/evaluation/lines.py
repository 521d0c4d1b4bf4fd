"""Structural AP and F-score of line segments, on a 128 x 128 grid."""

from collections.abc import Sequence

import numpy as np

from fastdetr.data.split import Split
from fastdetr.evaluation.found import Curve, Found

THRESHOLDS = (5, 10, 15)
_GRID = 128


def structural_ap(split: Split, found: Sequence[Found]) -> tuple[dict[str, float], list[Curve]]:
    """Returns sAP and sF at each threshold, which are -1 if there are no true segments, and their curves."""
    nearest = []
    distances = []
    true_segments = 0
    for index, own in enumerate(found):
        height, width = split.size(index)
        scale = _GRID / np.array([width, height, width, height])
        truth = split.coords[split.objects(index)]
        segment, distance = _nearest(own.coords * scale, truth * scale)
        nearest.append(segment + true_segments)
        distances.append(distance)
        true_segments += len(truth)
    by_score = np.argsort(-np.concatenate([own.scores for own in found]), kind="stable")
    segment = np.concatenate(nearest)[by_score]
    distance = np.concatenate(distances)[by_score]

    metrics = {}
    curves = []
    for threshold in THRESHOLDS:
        close = np.flatnonzero(distance < threshold)
        _, first_to_reach = np.unique(segment[close], return_index=True)  # later ones are false
        ranks = np.sort(close[first_to_reach]) + 1
        hits = np.arange(1, len(ranks) + 1)
        recall = hits / max(true_segments, 1)
        precision = hits / ranks
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        f_scores = 2 * precision * recall / (precision + recall)
        metrics[f"sAP{threshold}"] = float(envelope.sum() / true_segments) if true_segments else -1.0
        metrics[f"sF{threshold}"] = float(f_scores.max(initial=0)) if true_segments else -1.0
        curves.append(Curve(f"sAP{threshold}", recall, envelope))
    return metrics, curves


def _nearest(predicted: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each prediction's nearest true segment, and the squared endpoint distances in the better order."""
    if len(truth) == 0:
        return np.zeros(len(predicted), np.int64), np.full(len(predicted), np.inf)
    forwards = ((predicted[:, None] - truth) ** 2).sum(2)
    backwards = ((predicted[:, None] - np.roll(truth, 2, axis=1)) ** 2).sum(2)
    distances = np.minimum(forwards, backwards)
    return distances.argmin(1), distances.min(1)

"""COCO's metrics, from hotcoco. It sees images and classes as numbers from 1, whatever the data calls them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from hotcoco import COCO, COCOeval, panoptic

from fastdetr.data.masks import encode_masks
from fastdetr.data.split import Split
from fastdetr.evaluation.found import Curve, Found
from fastdetr.runtime.files import JsonObject

USUAL_LIMIT = 100
NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
# Positions in COCO's tables.
_IOU_50 = 0
_IOU_75 = 5
_ALL_SIZES = 0
_SIZES = {"s": 1, "m": 2, "l": 3}


class AveragePrecision(NamedTuple):
    """COCO's figures, AP by class, and each class's curve at IoU 0.5."""

    metrics: dict[str, float]
    per_class: list[JsonObject]
    curves: list[Curve]


def origin_and_extent(coords: np.ndarray) -> np.ndarray:
    """Turns (x1, y1, x2, y2) [N, 4] into COCO's (x, y, width, height)."""
    coords = coords.astype(np.float64)
    return np.concatenate([coords[:, :2], coords[:, 2:] - coords[:, :2]], 1)


def ground_truth(split: Split, masks: bool) -> COCO:
    """Returns a split's objects as hotcoco holds them, with their masks if asked."""
    sizes = [split.size(index) for index in range(len(split))]
    images = [{"id": number, "height": height, "width": width} for number, (height, width) in enumerate(sizes, 1)]
    stuff = split.classes.stuff or ()
    categories = [
        {"id": label + 1, "name": str(label), "isthing": int(label not in stuff)}
        for label in range(len(split.classes.ids))
    ]
    shapes: Any = None
    if masks:
        shapes = [rle for index in range(len(split)) for rle in encode_masks(split.masks(index, split.objects(index)))]
    rows = split.all_objects()
    image_ids = np.repeat(np.arange(len(split)) + 1, split.object_counts())
    return COCO.from_arrays(
        images,
        categories,
        image_ids,
        split.labels[rows] + 1,
        origin_and_extent(split.coords[rows]),
        area=split.areas[rows],
        iscrowd=split.crowd[rows],
        segmentation=shapes,
    )


def average_precision(truth: COCO, split: Split, found: Sequence[Found], masks: bool, limit: int) -> AveragePrecision:
    """Scores each image's boxes, or its masks, counting up to `limit` detections of a class in an image.

    AR1, AR10 and AR100 are always at those limits. A higher `limit` adds an AR of its own name.
    """
    limits = sorted({1, 10, USUAL_LIMIT, limit})
    evaluator = COCOeval(truth, _detections(truth, found, masks), "segm" if masks else "bbox")
    evaluator.params.max_dets = limits
    evaluator.evaluate()
    evaluator.accumulate()
    tables: Any = evaluator.eval
    precision = np.asarray(tables["precision"])[..., -1]  # [IoU, recall, class, size]
    recall = np.asarray(tables["recall"])  # [IoU, class, size, limit]
    overall = precision[..., _ALL_SIZES]

    parts = {"AP": overall, "AP50": overall[_IOU_50], "AP75": overall[_IOU_75]}
    parts |= {f"AP{name}": precision[..., size] for name, size in _SIZES.items()}
    parts |= {f"AR{most}": recall[:, :, _ALL_SIZES, position] for position, most in enumerate(limits)}
    parts |= {f"AR{name}": recall[:, :, size, -1] for name, size in _SIZES.items()}

    result = AveragePrecision({name: _mean(values) for name, values in parts.items()}, per_class=[], curves=[])
    for label, (class_id, name) in enumerate(zip(split.classes.ids, split.classes.names, strict=True)):
        own = overall[:, :, label]
        if (own >= 0).any():
            result.per_class.append({"id": class_id, "name": name, "AP": _mean(own), "AP50": _mean(own[_IOU_50])})
            result.curves.append(Curve(name, recall=np.linspace(0, 1, own.shape[1]), precision=own[_IOU_50]))
    return result


def panoptic_quality(truth: COCO, found: Sequence[Found]) -> dict[str, float]:
    """Returns PQ, SQ and RQ, for all classes, for things and for stuff."""
    evaluator = panoptic.PanopticEval(truth, _detections(truth, found, masks=True))
    evaluator.evaluate()
    names = [name + part for part in ("", "_things", "_stuff") for name in ("PQ", "SQ", "RQ")]
    return dict(zip(names, evaluator.stats, strict=True))


def _detections(truth: COCO, found: Sequence[Found], masks: bool) -> COCO:
    if masks:  # without boxes, so that sizes are those of the masks
        entries = [
            {"image_id": number, "category_id": label + 1, "score": score, "segmentation": rle}
            for number, own in enumerate(found, 1)
            for label, score, rle in zip(own.classes.tolist(), own.scores.tolist(), own.masks or (), strict=True)
        ]
        return truth.load_res(entries)
    tables = []
    for number, own in enumerate(found, 1):
        image_ids = np.full(len(own.scores), number)
        tables.append(np.column_stack([image_ids, origin_and_extent(own.coords), own.scores, own.classes + 1]))
    return truth.load_res(np.concatenate(tables))


def _mean(values: np.ndarray) -> float:
    """COCO marks a cell with no ground truth by -1."""
    scored = values[values >= 0]
    return float(scored.mean()) if len(scored) else -1.0

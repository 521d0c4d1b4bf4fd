"""COCO's metrics, from hotcoco. It sees images and classes as numbers from 1, whatever the data calls them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from hotcoco import COCO, COCOeval, panoptic

from fastdetr.data.masks import encode_masks
from fastdetr.data.split import Split
from fastdetr.evaluation.found import Curve, Found

USUAL_LIMIT = 100
NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


def origin_and_extent(coords: np.ndarray) -> np.ndarray:
    coords = coords.astype(np.float64)
    return np.concatenate([coords[:, :2], coords[:, 2:] - coords[:, :2]], 1)


def ground_truth(split: Split, masks: bool) -> COCO:
    images = [
        {"id": index + 1, "height": size[0], "width": size[1]}
        for index, size in enumerate(map(split.size, range(len(split))))
    ]
    stuff = split.classes.stuff or ()
    categories = [
        {"id": label + 1, "name": str(label), "isthing": int(label not in stuff)}
        for label in range(len(split.classes.ids))
    ]
    rows = split.all_objects()
    shapes: Any = (
        [rle for index in range(len(split)) for rle in encode_masks(split.masks(index, split.objects(index)))]
        if masks
        else None
    )
    image_ids = np.repeat(np.arange(len(split)) + 1, split.object_counts())
    columns = {"area": split.areas[rows], "iscrowd": split.crowd[rows]}
    return COCO.from_arrays(
        images,
        categories,
        image_ids,
        split.labels[rows] + 1,
        origin_and_extent(split.coords[rows]),
        **columns,
        segmentation=shapes,
    )


def _detections(truth: COCO, found: Sequence[Found], masks: bool) -> COCO:
    if masks:  # without boxes, so that sizes are those of the masks
        entries = [
            {"image_id": index + 1, "category_id": label + 1, "score": score, "segmentation": rle}
            for index, own in enumerate(found)
            for label, score, rle in zip(own.classes.tolist(), own.scores.tolist(), own.masks or (), strict=True)
        ]
        return truth.load_res(entries)
    tables = [
        np.column_stack(
            [np.full(len(own.scores), index + 1), origin_and_extent(own.coords), own.scores, own.classes + 1]
        )
        for index, own in enumerate(found)
    ]
    return truth.load_res(np.concatenate(tables))


def _mean(values: np.ndarray) -> float:
    return float(values[values >= 0].mean()) if (values >= 0).any() else -1.0


def average_precision(
    truth: COCO, split: Split, found: Sequence[Found], kind: str, limit: int
) -> tuple[dict[str, float], list[dict[str, Any]], list[Curve]]:
    """The twelve figures, AP by class, and each class's curve at IoU 0.5. AR100 is at `limit` detections."""
    evaluator = COCOeval(truth, _detections(truth, found, kind == "segm"), kind)
    evaluator.params.max_dets = [1, 10, limit]
    evaluator.evaluate()
    evaluator.accumulate()
    tables: Any = evaluator.eval
    # [IoU, recall, class, size] and [IoU, class, size, limit]
    precision, recall = np.asarray(tables["precision"])[..., -1], np.asarray(tables["recall"])
    parts = [
        precision[..., 0],
        precision[0, ..., 0],
        precision[5, ..., 0],
        *(precision[..., size] for size in (1, 2, 3)),
    ]
    parts += [*(recall[:, :, 0, most] for most in range(3)), *(recall[:, :, size, -1] for size in (1, 2, 3))]
    per_class, curves = [], []
    for label, (class_id, name) in enumerate(zip(split.classes.ids, split.classes.names, strict=True)):
        own = precision[:, :, label, 0]
        if (own >= 0).any():
            per_class.append({"id": class_id, "name": name, "AP": _mean(own), "AP50": _mean(own[0])})
            curves.append(Curve(name, np.linspace(0, 1, own.shape[1]), own[0]))
    return dict(zip(NAMES, map(_mean, parts), strict=True)), per_class, curves


def panoptic_quality(truth: COCO, found: Sequence[Found]) -> dict[str, float]:
    evaluator = panoptic.PanopticEval(truth, _detections(truth, found, masks=True))
    evaluator.evaluate()
    names = [name + part for part in ("", "_things", "_stuff") for name in ("PQ", "SQ", "RQ")]
    return dict(zip(names, evaluator.stats, strict=True))

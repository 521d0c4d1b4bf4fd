from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastdetr.data.split import Split
from fastdetr.evaluation import coco, lines
from fastdetr.evaluation.found import Curve, Found

__all__ = ["Found", "Report", "score"]


@dataclass
class Report:
    metrics: dict[str, float]  # -1 where there is no ground truth to score against
    headline: str  # the metric that decides which checkpoint is best
    curves: list[Curve]
    split: Split
    found: Sequence[Found]
    per_class: list[dict[str, Any]] = field(default_factory=list)

    def summary(self) -> str:
        shown = ("AP", "AP50", "AP75", "mask_AP", "PQ", "PQ_things", "PQ_stuff", "sAP5", "sAP10", "sAP15", "sF10")
        return "  ".join(f"{name} {self.metrics[name]:.3f}" for name in shown if name in self.metrics)

    def results(self) -> Iterator[dict[str, Any]]:
        """COCO's result format, in the dataset's own ids."""
        for index, found in enumerate(self.found):
            image_id, field_name = self.split.record(index).id, "bbox" if self.split.key == "boxes" else "line"
            rows = zip(
                found.scores.tolist(),
                found.classes.tolist(),
                coco.origin_and_extent(found.coords).round(3).tolist(),
                strict=True,
            )
            for position, (confidence, label, coords) in enumerate(rows):
                entry = {
                    "image_id": image_id,
                    "category_id": self.split.classes.ids[label],
                    field_name: coords,
                    "score": confidence,
                }
                yield entry if found.masks is None else entry | {"segmentation": found.masks[position]}


def score(split: Split, found: Sequence[Found], queries: int = 100, panoptic: bool = False) -> Report:
    if split.key == "lines":
        metrics, curves = lines.structural_ap(split, found)
        return Report(metrics, "sAP10", curves, split, found)
    with_masks = found[0].masks is not None
    truth = coco.ground_truth(split, with_masks)
    most = int(split.object_counts().max())
    limit = coco.USUAL_LIMIT if most <= coco.USUAL_LIMIT else max(most, queries)
    metrics, per_class, curves = coco.average_precision(truth, split, found, "bbox", limit)
    headline = "AP"
    if with_masks:
        metrics |= {
            f"mask_{name}": value
            for name, value in coco.average_precision(truth, split, found, "segm", limit)[0].items()
        }
        headline = "mask_AP"
    if with_masks and panoptic and split.classes.stuff is not None:
        metrics |= coco.panoptic_quality(truth, found)
        headline = "PQ"
    return Report(metrics | {"max_detections": limit}, headline, curves, split, found, per_class)

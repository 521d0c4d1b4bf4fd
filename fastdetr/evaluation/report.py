"""All of a split's scores in one report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from fastdetr.data.split import Split
from fastdetr.evaluation import coco, lines
from fastdetr.evaluation.found import Curve, Found
from fastdetr.runtime.files import JsonObject

__all__ = ["Found", "Report", "headline_metric", "score"]
_IN_SUMMARY = ("AP", "AP50", "AP75", "mask_AP", "PQ", "PQ_things", "PQ_stuff", "sAP5", "sAP10", "sAP15", "sF10")


@dataclass
class Report:
    """The scores of `found`, which has one entry for each image of `split`."""

    metrics: dict[str, float]  # -1 where there is no ground truth to score against
    headline: str  # the metric that decides which checkpoint is best
    curves: list[Curve]
    split: Split
    found: Sequence[Found]
    per_class: list[JsonObject] = field(default_factory=list)

    def summary(self) -> str:
        """Returns the main metrics on one line."""
        parts = [f"{name} {self.metrics[name]:.3f}" for name in _IN_SUMMARY if name in self.metrics]
        if self.metrics.get("max_detections", coco.USUAL_LIMIT) != coco.USUAL_LIMIT:
            parts.append(f"(up to {self.metrics['max_detections']} detections an image)")
        return "  ".join(parts)

    def results(self) -> Iterator[JsonObject]:
        """Yields the detections in COCO's result format, with the dataset's own ids."""
        field_name = "bbox" if self.split.key == "boxes" else "line"
        for index, found in enumerate(self.found):
            image_id = self.split.record(index).id
            shapes = coco.origin_and_extent(found.coords).round(3).tolist()
            scores = found.scores.tolist()
            for position, label in enumerate(found.classes.tolist()):
                entry = {
                    "image_id": image_id,
                    "category_id": self.split.classes.ids[label],
                    field_name: shapes[position],
                    "score": scores[position],
                }
                if found.masks is not None:
                    entry["segmentation"] = found.masks[position]
                yield entry


def headline_metric(split: Split, *, masks: bool, panoptic: bool) -> str:
    """Returns the name of the metric by which models are compared on a split."""
    if split.key == "lines":
        return "sAP10"
    if not masks:
        return "AP"
    return "PQ" if panoptic and split.classes.stuff is not None else "mask_AP"


def score(split: Split, found: Sequence[Found], queries: int = 100, panoptic: bool = False) -> Report:
    """Scores each image's detections.

    COCO's limit of 100 detections rises to fit the most crowded image, and then to the model's `queries`.
    """
    has_masks = found[0].masks is not None
    headline = headline_metric(split, masks=has_masks, panoptic=panoptic)
    if split.key == "lines":
        metrics, curves = lines.structural_ap(split, found)
        return Report(metrics, headline, curves, split, found)

    truth = coco.ground_truth(split, has_masks)
    most_objects = int(split.object_counts().max())
    limit = coco.USUAL_LIMIT if most_objects <= coco.USUAL_LIMIT else max(most_objects, queries)
    metrics, per_class, curves = coco.average_precision(truth, split, found, masks=False, limit=limit)
    if has_masks:
        of_masks = coco.average_precision(truth, split, found, masks=True, limit=limit)
        metrics |= {f"mask_{name}": value for name, value in of_masks.metrics.items()}
    if headline == "PQ":
        metrics |= coco.panoptic_quality(truth, found)
    return Report(metrics | {"max_detections": limit}, headline, curves, split, found, per_class)

"""A model's scores on a split, with the images shared among the ranks."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fastdetr.config import ModelConfig
from fastdetr.data.masks import encode_masks
from fastdetr.data.split import Classes, Split, some_names
from fastdetr.evaluation.report import Found, Report, score
from fastdetr.inference.predictor import Predictor
from fastdetr.runtime.files import write_json, write_json_list
from fastdetr.runtime.log import logger, progress
from fastdetr.weights.transfer import name_key


def labels_of_classes(classes: Classes, config: ModelConfig) -> list[int]:
    """The model's label for each of a dataset's classes, or -1: by name, or by id if it has no names."""
    ids = {str(class_id): label for label, class_id in enumerate(config.ids)}
    names = {name_key(name): label for label, name in enumerate(config.class_names or ())}
    exact = {name: label for label, name in enumerate(config.class_names or ())}
    labels = []
    for class_id, name in zip(classes.ids, classes.names, strict=True):
        by_id = ids.get(str(class_id), -1)
        trusts_id = config.class_names is None or (by_id >= 0 and config.class_names[by_id] == name)
        labels.append(by_id if trusts_id else exact.get(name, names.get(name_key(name), -1)))
    return labels


def evaluate(predictor: Predictor, split: Split, group: Any = None) -> Report:
    """Sets the predictor's threshold to zero, unless it is panoptic. All ranks of a `group` must call."""
    config = predictor.config
    labels = labels_of_classes(split.classes, config)
    present = set(split.labels[split.all_objects()].tolist())
    unknown = [name for index, name in enumerate(split.classes.names) if labels[index] < 0 and index in present]
    if max(labels, default=-1) < 0:
        raise ValueError(
            f"the model knows none of the data's classes ({some_names(split.classes.names)}); "
            f"it has {some_names(config.names)}"
        )
    if unknown:
        logger.warning(f"the model does not know {some_names(unknown)}, so those classes score 0")
    class_of_label = torch.full((config.num_classes,), -1)
    for index, label in enumerate(labels):
        if label >= 0:
            class_of_label[label] = index
    if config.stuff_classes is None:
        predictor.threshold = 0

    rank, ranks = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
    own = range(rank, len(split), ranks)
    found = {}
    for index, result in progress(
        predictor.stream(split, own), f"evaluate {split.name}", len(own), unit="img", leave=False
    ):
        classes = class_of_label[result["labels"]]
        known = classes >= 0
        masks = encode_masks(result["masks"][known]) if "masks" in result else None
        found[index] = Found(
            result["scores"][known].numpy(), classes[known].numpy(), result[split.key][known].numpy(), masks
        )
    parts: list[Any] = [found]
    if group is not None:
        parts *= ranks
        dist.all_gather_object(parts, found, group)
    return score(
        split,
        [parts[index % ranks][index] for index in range(len(split))],
        config.num_queries,
        config.stuff_classes is not None,
    )


def write_report(report: Report, folder: Path) -> None:
    from fastdetr.viz.plots import precision_recall  # matplotlib is slow to import

    write_json(folder / "metrics.json", {**report.metrics, "per_class": report.per_class})
    write_json_list(folder / "results.json", report.results())
    title = report.split.name + (", IoU 0.5" if report.split.key == "boxes" else "")
    precision_recall(report.curves, title, folder / "precision_recall.png")

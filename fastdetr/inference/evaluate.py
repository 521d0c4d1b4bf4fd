"""A model's scores on a split, with the images shared among the ranks."""

import itertools
from pathlib import Path

import torch
import torch.distributed as dist

from fastdetr.config import ModelConfig
from fastdetr.data.layout import Wanted
from fastdetr.data.masks import encode_masks
from fastdetr.data.split import Classes, Split
from fastdetr.data.summary import some_names
from fastdetr.evaluation.report import Found, Report, score
from fastdetr.inference.predictor import Predictor
from fastdetr.models.detector import Detector
from fastdetr.runtime.files import write_json, write_json_list
from fastdetr.runtime.log import logger, progress
from fastdetr.weights.transfer import match_names


def wanted_by(model: Detector) -> Wanted:
    """Returns what must be read from a dataset to score a model."""
    config = model.config
    return Wanted(lines=model.key == "lines", masks=config.masks, panoptic=config.stuff_classes is not None)


def labels_of_classes(classes: Classes, config: ModelConfig) -> list[int]:
    """Returns the model's label for each of a dataset's classes, or -1: by name, or by id if it has no names."""
    label_of_id = {str(class_id): label for label, class_id in enumerate(config.ids)}
    pairs = {index: label_of_id[key] for index, key in enumerate(map(str, classes.ids)) if key in label_of_id}
    if config.class_names is not None:
        # An id still tells two classes of one name apart.
        agreed = {index: label for index, label in pairs.items() if config.class_names[label] == classes.names[index]}
        pairs = match_names(classes.names, config.class_names, settled=agreed)
    return [pairs.get(index, -1) for index in range(len(classes.ids))]


def check_classes(split: Split, config: ModelConfig) -> None:
    """Raises a ValueError if the model knows none of a split's classes, and warns of any that it lacks."""
    labels = labels_of_classes(split.classes, config)
    if max(labels, default=-1) < 0:
        raise ValueError(
            f"the model knows none of the data's classes ({some_names(split.classes.names)}) in {split.name}; "
            f"it has {some_names(config.names)}"
        )
    present = set(split.labels[split.all_objects()].tolist())
    unknown = [name for index, name in enumerate(split.classes.names) if labels[index] < 0 and index in present]
    if unknown:
        logger.warning(f"the model does not know {some_names(unknown)}, so those classes score 0")


def evaluate(predictor: Predictor, split: Split, group: dist.ProcessGroup | None = None) -> Report:
    """Runs the predictor on a split, and scores all its detections, or a panoptic model's segments.

    Call `check_classes` first. With a `group`, all its ranks must call, and each runs a share of the images.
    """
    config = predictor.config
    is_panoptic = config.stuff_classes is not None
    class_of_label = torch.full((config.num_classes,), -1)
    for index, label in enumerate(labels_of_classes(split.classes, config)):
        if label >= 0:
            class_of_label[label] = index

    own = range(len(split))
    if group is not None:
        own = own[dist.get_rank(group) :: dist.get_world_size(group)]
    results = predictor.stream(split, own, threshold=None if is_panoptic else 0)
    found: dict[int, Found] = {}
    for index, result in progress(results, f"evaluate {split.name}", len(own), unit="img", leave=False):
        classes = class_of_label[result["labels"]]
        known = classes >= 0
        found[index] = Found(
            scores=result["scores"][known].numpy(),
            classes=classes[known].numpy(),
            coords=result[split.key][known].numpy(),
            masks=encode_masks(result["masks"][known]) if "masks" in result else None,
        )
    if group is not None:
        shares = [found] * dist.get_world_size(group)
        dist.all_gather_object(shares, found, group)
        found = dict(itertools.chain.from_iterable(share.items() for share in shares))
    return score(split, [found[index] for index in range(len(split))], config.num_queries, is_panoptic)


def write_report(report: Report, folder: Path) -> None:
    """Writes metrics.json, results.json and precision_recall.png into `folder`."""
    from fastdetr.viz.plots import precision_recall  # matplotlib is slow to import

    split = report.split
    scored = {"split": split.name, "images": len(split)}
    write_json(folder / "metrics.json", {**scored, **report.metrics, "per_class": report.per_class})
    write_json_list(folder / "results.json", report.results())
    title = f"{split.name}, IoU 0.5" if split.key == "boxes" else split.name
    precision_recall(report.curves, title, folder / "precision_recall.png")

"""What a run writes about itself: JSON lines, TensorBoard and pictures."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from fastdetr.evaluation.coco import NAMES
from fastdetr.evaluation.report import Report
from fastdetr.inference.predictor import Predictor
from fastdetr.runtime.files import JsonObject, replacing, writing
from fastdetr.training.checkpoint import Position
from fastdetr.training.run_folder import RunFolder
from fastdetr.viz import plots
from fastdetr.viz.overlay import overlay, sheet

_SAMPLES = 6
_SAMPLE_SIZE = (640, 640)


def loss_entries(prefix: str, means: Mapping[str, float], weights: Mapping[str, float]) -> dict[str, float]:
    """Returns the original's keys: each weighted term by its name, and every term as it is with `_unscaled`."""
    if not weights:
        return {f"{prefix}_{name}": value for name, value in means.items()}
    entries = {name: value for name, value in means.items() if name in ("loss", "class_error")}
    entries |= {name: value * weights[name] for name, value in means.items() if name in weights}
    entries |= {f"{name}_unscaled": value for name, value in means.items() if name != "loss"}
    return {f"{prefix}_{name}": value for name, value in entries.items()}


def metric_entries(metrics: Mapping[str, float]) -> JsonObject:
    """Returns each metric as `test_NAME`, after the original's lists of twelve."""
    entries: JsonObject = {}
    for key, prefix in (("test_coco_eval_bbox", ""), ("test_coco_eval_masks", "mask_")):
        if prefix + NAMES[0] in metrics:
            entries[key] = [metrics[prefix + name] for name in NAMES]
    return entries | {f"test_{name}": value for name, value in metrics.items()}


def read_lines(path: Path) -> list[JsonObject]:
    """Returns the entries of a file of JSON lines. One that a kill cut short has no newline, and is left out."""
    if not path.exists():
        return []
    *whole_lines, _ = path.read_text().split("\n")
    try:
        return [json.loads(line) for line in whole_lines if line]
    except ValueError as error:
        raise ValueError(f"{path} has a line that is not JSON: {error}") from None


def write_lines(path: Path, entries: Sequence[JsonObject]) -> None:
    """Replaces `path` by one JSON line for each entry."""
    with replacing(path) as temporary:
        temporary.write_text("".join(json.dumps(entry) + "\n" for entry in entries))


class Logs:
    """The first rank's logs. It drops the steps that came after `position`, which is at step number `first_step`."""

    def __init__(self, folder: RunFolder, position: Position, first_step: int, tensorboard: bool) -> None:
        def is_before(entry: JsonObject) -> bool:
            if entry["epoch"] != position.epoch:  # a new batch size numbers the steps anew
                return entry["epoch"] < position.epoch
            return position.step_in_epoch > 0 and entry["step"] <= first_step

        self.folder = folder
        write_lines(folder.steps, list(filter(is_before, read_lines(folder.steps))))
        self.board = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(folder.tensorboard, purge_step=first_step + 1)

    def step(self, number: int, values: Mapping[str, float]) -> None:
        """Adds a line to steps.jsonl."""
        with writing(self.folder.steps), self.folder.steps.open("a") as file:
            file.write(json.dumps({"step": number, **values}) + "\n")
        self._to_board("train", values, number)

    def evaluation(self, history: Sequence[JsonObject], report: Report, predictor: Predictor, step: int) -> None:
        """Writes log.txt, the curves, and the predictor's results on a few validation images."""
        write_lines(self.folder.log, history)
        self._to_board("validation", report.metrics, step)
        plots.training_curves(history, report.headline, self.folder.curves)
        pictures = []
        for index, result in predictor.stream(report.split, range(min(_SAMPLES, len(report.split)))):
            picture = overlay(report.split.image(index), predictor.named(result))
            picture.thumbnail(_SAMPLE_SIZE)
            pictures.append(picture)
        with replacing(self.folder.samples) as temporary:
            sheet(pictures, columns=3).save(temporary, "JPEG", quality=90)

    def _to_board(self, section: str, values: Mapping[str, float], step: int) -> None:
        if self.board is None:
            return
        with writing(self.folder.tensorboard):
            for name, value in values.items():
                self.board.add_scalar(f"{section}/{name}", value, step)
            self.board.flush()

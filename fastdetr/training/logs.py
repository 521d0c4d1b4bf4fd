"""What a run writes about itself: JSON lines, TensorBoard and pictures."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastdetr.evaluation.coco import NAMES
from fastdetr.evaluation.report import Report
from fastdetr.inference.predictor import Predictor
from fastdetr.runtime.files import replacing
from fastdetr.viz import plots
from fastdetr.viz.overlay import overlay, sheet

_SAMPLES, _SAMPLE_SIZE, _SAMPLE_THRESHOLD = 6, (640, 640), 0.5


def loss_entries(prefix: str, means: Mapping[str, float], weights: Mapping[str, float]) -> dict[str, float]:
    """The original's keys: weighted terms by their name, and every term as it is with _unscaled."""
    plain = {name: value for name, value in means.items() if not weights or name in ("loss", "class_error")}
    weighted = {name: value * weights[name] for name, value in means.items() if name in weights}
    unscaled = {f"{name}_unscaled": value for name, value in means.items() if weights and name != "loss"}
    return {f"{prefix}_{name}": value for name, value in (plain | weighted | unscaled).items()}


def metric_entries(metrics: Mapping[str, float]) -> dict[str, Any]:
    lists = {"test_coco_eval_bbox": NAMES, "test_coco_eval_masks": [f"mask_{name}" for name in NAMES]}
    entries: dict[str, Any] = {
        key: [metrics[name] for name in names] for key, names in lists.items() if names[0] in metrics
    }
    return entries | {f"test_{name}": value for name, value in metrics.items()}


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A line that a kill cut short has no newline, and is left out."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1] if line] if path.exists() else []


def write_lines(path: Path, entries: Sequence[Mapping[str, Any]]) -> None:
    with replacing(path) as temporary:
        temporary.write_text("".join(json.dumps(entry) + "\n" for entry in entries))


class Logs:
    def __init__(self, folder: Path, first_step: int, tensorboard: bool) -> None:
        self.folder, self.steps = folder, folder / "steps.jsonl"
        write_lines(self.steps, [entry for entry in read_lines(self.steps) if entry["step"] <= first_step])
        self.board: Any = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(folder / "tensorboard", purge_step=first_step + 1)

    def step(self, entry: Mapping[str, Any]) -> None:
        with self.steps.open("a") as file:
            file.write(json.dumps(entry) + "\n")
        self._to_board("train", entry, entry["step"])

    def evaluation(self, history: Sequence[Mapping[str, Any]], report: Report, predictor: Predictor, step: int) -> None:
        self._to_board("validation", report.metrics, step)
        plots.training_curves(history, report.headline, self.folder / "curves.png")
        pictures = []
        predictor.threshold = max(predictor.threshold, _SAMPLE_THRESHOLD)
        for index, result in predictor.stream(report.split, range(min(_SAMPLES, len(report.split)))):
            pictures.append(overlay(report.split.image(index), predictor.named(result)))
            pictures[-1].thumbnail(_SAMPLE_SIZE)
        with replacing(self.folder / "samples.jpg") as temporary:
            sheet(pictures, columns=3).save(temporary, "JPEG", quality=90)

    def _to_board(self, section: str, values: Mapping[str, Any], step: int) -> None:
        if self.board is not None:
            for name, value in values.items():
                if name != "step":
                    self.board.add_scalar(f"{section}/{name}", value, step)
            self.board.flush()

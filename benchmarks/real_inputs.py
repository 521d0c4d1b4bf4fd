"""Real annotations, predictions and image sizes, from the folder that FASTDETR_TEST_DATA names."""

import functools
import os
import random
from pathlib import Path

import torch
from safetensors.torch import load_file

from fastdetr.bench.inputs import FAMILIES, Inputs
from fastdetr.data.augmentation import Plan, apply_to_boxes, apply_to_lines
from fastdetr.data.folder import DataFolder
from fastdetr.data.layout import Wanted

DATASETS = {"coco": "coco_val5k_boxes", "dense": "nanoshapes_roboflow", "lines": "york_urban"}


@functools.cache
def read_split(root, data):
    return DataFolder(root / "data" / DATASETS[data], Wanted(lines=data == "lines")).read(None, "train")


class RealInputs(Inputs):
    def __init__(self, root):
        self.root = root

    def targets(self, family, batch):
        split, targets = read_split(self.root, family.data), []
        for index in torch.randint(len(split), (batch,)).tolist():
            rows, plan = split.objects(index), Plan(0, 0, split.size(index), split.size(index))
            relative = apply_to_boxes if family.key == "boxes" else apply_to_lines
            coords, kept = relative(torch.from_numpy(split.coords[rows]).float(), plan)
            targets.append({"labels": torch.from_numpy(split.labels[rows])[kept], family.key: coords})
        return targets

    def problem(self, family, batch, state):
        if family != FAMILIES["detr"] or state != "trained":
            return super().problem(family, batch, state)
        real = load_file(self.root / "golden/coco_predictions.safetensors")
        parts = (real[f"target_{name}"].split(real["target_counts"].tolist())[:batch] for name in ("labels", "boxes"))
        targets = [{"labels": labels, "boxes": boxes} for labels, boxes in zip(*parts, strict=True)]
        return real["logits"][:, :batch].contiguous(), real["boxes"][:, :batch].contiguous(), targets

    def photo_sizes(self, count):
        split = read_split(self.root, "coco")
        return [split.size(index) for index in random.Random(0).sample(range(len(split)), count)]


def available_inputs():
    root = os.environ.get("FASTDETR_TEST_DATA")
    return RealInputs(Path(root)) if root else Inputs()

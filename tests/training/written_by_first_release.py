"""Run by test_first_release.py with release 0.1 on the path. It leaves models and stopped runs in its folder."""

import contextlib
import json
import sys
from pathlib import Path

import torch
from fastdetr.training.setup import read_data

import fastdetr
import fastdetr.training.run_folder as run_folder

SETTINGS = json.loads(sys.argv[1])
save = run_folder.RunFolder.save


def train_until(folder, saves, **settings):
    """Stops after so many saves of `last` in `folder`."""
    remaining = [saves]

    def save_and_stop(self, name, *arguments):
        save(self, name, *arguments)
        remaining[0] -= self.path.name == folder and name == "last"
        if remaining[0] == 0:
            raise KeyboardInterrupt

    run_folder.RunFolder.save = save_and_stop
    with contextlib.suppress(KeyboardInterrupt):
        fastdetr.Trainer(fastdetr.TrainConfig(**SETTINGS | settings)).fit()


train_until("detr", saves=4, output_dir="detr", epochs=2, ema=0.9, checkpoint_minutes=0)  # in its second epoch
train_until("fine", saves=1, output_dir="letr", epochs=1, model="letr", checkpoint_minutes=0)

held_out = {}
for name in ("coco", "voc", "yolo"):
    _, val = read_data(fastdetr.TrainConfig(**SETTINGS | {"data": name}), None, None)
    held_out[name] = sorted(Path(val.record(index).path).name for index in range(len(val)))
Path("held_out.json").write_text(json.dumps(held_out))

models = ("detr/best", "letr/fine/last")
detections = {model: fastdetr.Predictor(model, threshold=0)("coco/train2017/0_00.png")[0] for model in models}
torch.save(detections, "detections.pth")

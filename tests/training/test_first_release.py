"""Models and stopped runs that release 0.1 wrote. That release is taken from the repository's history."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from helpers import TINY
from toy_data import write_coco, write_voc, write_yolo

import fastdetr
from fastdetr import TrainConfig, Trainer
from fastdetr.cli import main
from fastdetr.data.folder import DataFolder
from fastdetr.data.layout import Wanted
from fastdetr.training import first_release
from fastdetr.training.logs import read_lines

RELEASE = "38361b8"
SETTINGS = dict(TINY, data="coco", backbone_weights="none", image_size=32, device="cpu", lr_backbone=0.0, batch_size=9)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    archive = subprocess.run(
        ["git", "archive", RELEASE, "fastdetr", "kernels"], cwd=Path(__file__).parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this checkout does not have commit {RELEASE}")
    code = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(code, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
    folder = tmp_path_factory.mktemp("runs")
    for name, write in {"coco": write_coco, "voc": write_voc, "yolo": write_yolo}.items():
        write(folder / name, train=20, val=0)
    script = shutil.copy(Path(__file__).with_name("written_by_first_release.py"), code)
    subprocess.run(
        [sys.executable, script, json.dumps(SETTINGS)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(code)},
        check=True,
    )
    # Before any test trains on.
    for model in torch.load(folder / "detections.pth"):
        shutil.copytree(folder / model, folder / "models" / model, ignore=shutil.ignore_patterns("*.pth"))
    return folder


@pytest.fixture(autouse=True)
def in_its_folder(written, monkeypatch):
    monkeypatch.chdir(written)


def read(path):
    return json.loads(Path(path).read_text())


def test_its_models_give_the_same_detections():
    for model, expected in torch.load("detections.pth").items():
        (found,) = fastdetr.Predictor(f"models/{model}", threshold=0, device="cpu")("coco/train2017/0_00.png")
        assert found.pop("names") == expected.pop("names")
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("data", ["coco", "voc", "yolo"])
def test_its_hold_out_is_drawn_again(data):
    record = first_release.record_of({"train_split": None, "val_split": None, "seed": 42}, DataFolder(data, Wanted()))
    assert sorted(map(os.path.basename, record.validation)) == read("held_out.json")[data]


def test_its_stopped_run_is_scored_on_its_hold_out_and_goes_on_where_it_was():
    held_out = read("held_out.json")["coco"]
    assert main(["evaluate", "--data", "coco", "--weights", "detr/best", "--output_dir", "scores"]) == 0
    assert {f"0_{result['image_id'] - 1:02}.png" for result in read("scores/results.json")} == set(held_out)

    before = torch.load("detr/last/checkpoint.pth", weights_only=False)
    assert (before["position"]["epoch"], before["position"]["step_in_epoch"]) == (1, 1)
    (first_epoch,) = read_lines(Path("detr/log.txt"))
    Trainer(TrainConfig(**SETTINGS, output_dir="detr", epochs=2, ema=0.9)).fit()
    after = torch.load("detr/last/checkpoint.pth", weights_only=False)
    assert after["optimizer"]["state"][0]["step"] == 4
    decay = 4 / 13
    key = "class_embed.weight"
    torch.testing.assert_close(
        after["averaged"][key], decay * before["averaged"][key] + (1 - decay) * after["model"][key]
    )
    assert sorted(map(os.path.basename, read("detr/split.json")["validation"])) == held_out
    log = read_lines(Path("detr/log.txt"))
    assert log[0] == first_epoch and [entry["epoch"] for entry in log] == [0, 1]


def test_its_letr_run_goes_on_in_the_stage_where_it_stopped():
    coarse = Path("letr/coarse/last/checkpoint.pth").read_bytes()
    assert "test_sAP10" in Trainer(TrainConfig(resume="letr", device="cpu")).fit()
    assert Path("letr/coarse/last/checkpoint.pth").read_bytes() == coarse
    assert sorted(path.name for path in Path("letr").iterdir()) == ["best", "coarse", "fine", "focal"]
    for stage in ("fine", "focal"):
        held_out = sorted(map(os.path.basename, read(f"letr/{stage}/split.json")["validation"]))
        assert held_out == read("held_out.json")["coco"]

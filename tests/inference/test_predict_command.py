import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import tiny_model
from PIL import Image

from fastdetr.cli import main, predict
from fastdetr.viz.overlay import overlay


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    tiny_model(image_size=64, max_size=107).save_pretrained(folder)
    return folder


@pytest.fixture
def run(weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for number in range(5):
        Image.effect_noise((80, 60), 50).save(f"photos/{number}.jpg")
    return lambda *arguments: main(["predict", *arguments, "--weights", str(weights), "--threshold", "0"])


def done(name="predictions.json"):
    return [Path(entry["image"]).name for entry in json.loads(Path("predictions", name).read_text())]


@pytest.mark.parametrize("flags", [(), ("--batch_size", "2"), ("--attention",)])
def test_damaged_images_are_named_and_all_others_are_done(run, capsys, flags):
    Path("photos/0.jpg").write_bytes(b"")
    Path("photos/3.jpg").write_bytes(Path("photos/3.jpg").read_bytes()[:1000])
    assert run("photos", "gone.jpg", *flags) == 1
    errors = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error")]
    assert all(name in line for name, line in zip(["0.jpg", "3.jpg", "gone.jpg"], errors, strict=True))
    assert done() == ["1.jpg", "2.jpg", "4.jpg"] and len(list(Path("predictions").glob("*.pred.jpg"))) == 3


def test_an_interrupted_run_does_not_replace_complete_results(run, monkeypatch):
    def interrupted(pixels, result):
        raise KeyboardInterrupt

    assert run("photos") == 0
    monkeypatch.setattr(predict, "overlay", interrupted)
    assert run("photos") == 130
    assert len(done()) == 5 and done("predictions.partial.json") == ["0.jpg"]


def test_linked_folders_odd_suffixes_and_long_names_are_read_or_counted(run, caplog):
    long_name = "猫" * 83 + ".jpg"
    Path("more").mkdir()
    Path("more/linked").symlink_to(Path("photos").resolve())
    Path("photos/0.jpg").rename("photos/0.jfif")
    Path("photos/1.jpg").rename(f"photos/{long_name}")
    Path("photos/2.jpg").rename("photos/2.HEIC")
    assert run("more") == 0
    assert done() == ["0.jfif", "3.jpg", "4.jpg", long_name]
    assert "left 1 images unread" in caplog.text and "2.HEIC" in caplog.text


def test_a_failed_write_is_one_line_that_names_the_file(run, capsys):
    Path("predictions/0.pred.jpg").mkdir(parents=True)
    assert run("photos") == 1
    assert capsys.readouterr().err.splitlines()[-1] == "error: cannot write predictions/0.pred.jpg: Is a directory"


@pytest.mark.parametrize("names", [("é", "ü"), ("ж", "щ")])
def test_letters_beyond_ascii_are_drawn(names):
    def ink(name):
        result = {"names": [name], "scores": torch.ones(1), "boxes": torch.tensor([[20.0, 40, 600, 90]])}
        return np.asarray(overlay(torch.full((3, 100, 700), 255, dtype=torch.uint8), result)).max(2) < 100

    assert not np.array_equal(*map(ink, names))  # a font without them draws the same box for both

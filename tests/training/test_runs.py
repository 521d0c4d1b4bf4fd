"""A run's folder: whose it is, what resuming keeps, and whether `best/` is true."""

import errno
import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from helpers import TINY
from safetensors.torch import load_file
from toy_data import put, put_coco

import fastdetr
from fastdetr import TrainConfig, Trainer
from fastdetr.cli import main
from fastdetr.models.detector import Detector
from fastdetr.training import validation
from fastdetr.training.logs import Logs, read_lines
from fastdetr.training.loop import Loop
from fastdetr.training.run_folder import RunFolder

SETTINGS = {**TINY, "data": "data", "output_dir": "out", "backbone_weights": "none", "image_size": 32, "epochs": 1}


class SmallBackbone(torch.nn.Sequential):
    """A ResNet would make saving most of these tests' time."""

    num_channels = 8

    def __init__(self):
        super().__init__(torch.nn.Conv2d(3, 8, 16, 16), torch.nn.BatchNorm2d(8))


@pytest.fixture(autouse=True)
def data(in_empty_folder, monkeypatch):
    put_coco("data", "train", 4)
    put_coco("data", "val", 2)
    monkeypatch.setattr("fastdetr.viz.plots.training_curves", lambda *arguments: None)  # slow, and tested elsewhere


def trainer(**settings):
    return Trainer(TrainConfig(device="cpu", **settings), backbone=SmallBackbone())


def fit(**settings):
    return trainer(**SETTINGS | {"backbone": None} | settings).fit()


def command(*arguments, **settings):
    flags = [text for name, value in settings.items() for text in (f"--{name}", str(value))]
    return main([*arguments, *flags, "--device", "cpu"])


def read(path):
    return json.loads(Path(path).read_text())


def snapshot(folder="out"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def best_is_last(folder="out"):
    best, last = (load_file(f"{folder}/{name}/model.safetensors") for name in ("best", "last"))
    return all(torch.equal(best[key], last[key]) for key in best)


def script_scores(monkeypatch, *scores):
    """The next evaluations give these APs."""
    remaining = list(scores)
    evaluate = validation.evaluate

    def scripted(*arguments):
        report = evaluate(*arguments)
        report.metrics["AP"] = remaining.pop(0)
        return report

    monkeypatch.setattr(validation, "evaluate", scripted)


def test_evaluate_and_eval_score_the_images_that_the_run_held_out():
    put_coco("one", "train", 20)
    assert command("train", **SETTINGS | {"data": "one", "lr_backbone": 0, "batch_size": 18, "seed": 7}) == 0
    held_out = {Path(path).name for path in read("out/split.json")["validation"]}
    shutil.copytree("out/best", "published")
    assert command("evaluate", data="one", weights="published", output_dir="scores") == 0
    assert command("train", "--eval", data="one", output_dir="out") == 0
    for folder in ("scores", "out"):
        assert {result["image_id"] for result in read(f"{folder}/results.json")} == held_out
        metrics = read(f"{folder}/metrics.json")
        assert (metrics["split"], metrics["images"]) == ("held out", 2)


def test_the_same_command_is_refused_once_last_is_gone():
    fit()
    shutil.rmtree("out/last")
    before = snapshot()
    with pytest.raises(FileExistsError, match=r"would overwrite its best, log\.txt"):
        fit()
    assert snapshot() == before


def test_resuming_keeps_the_runs_settings_but_for_those_typed(caplog):
    own = {"lr": 3e-6, "batch_size": 4, "seed": 9, "ema": 0.5, "lr_backbone": 0}
    assert command("train", **SETTINGS | own) == 0
    assert command("train", resume="out", epochs=2, seed=42) == 0  # 42 is the default, and still counts as typed
    stored = read("out/run.json")
    assert {name: stored[name] for name in own} == own | {"seed": 42}
    assert "changes epochs from 1 to 2, seed from 9 to 42" in caplog.text
    assert read_lines(Path("out/steps.jsonl"))[-1]["lr"] <= 3e-6


def test_a_setting_that_is_newer_than_a_run_does_not_make_it_another(caplog):
    fit()
    put("out/run.json", {name: value for name, value in read("out/run.json").items() if name != "group_by_size"})
    fit()
    assert "already finished" in caplog.text


def test_resuming_takes_what_was_named_or_refuses():
    fit()
    shutil.copy("out/last/checkpoint.pth", "out/epoch1.pth")
    fit(resume="out", epochs=3)
    before = snapshot()
    with pytest.raises(FileExistsError, match="out/best has no checkpoint to go on from"):
        fit(resume="out/best", epochs=4)
    with pytest.raises(FileExistsError, match=r"going on from out/epoch1\.pth would overwrite"):
        fit(resume="out/epoch1.pth", epochs=4)
    assert fit(resume="out/epoch1.pth", epochs=2, output_dir="branch")["epoch"] == 1
    assert snapshot() == before


def test_eval_scores_the_average_of_a_run_with_ema():
    fit(ema=0.9, lr=1e-2)
    averaged = load_file("out/last/model.safetensors")
    raw = torch.load("out/last/checkpoint.pth", weights_only=False)["model"]
    assert not torch.equal(raw["class_embed.weight"], averaged["class_embed.weight"])
    scoring = trainer(eval=True, resume="out")
    scoring.fit()
    torch.testing.assert_close(scoring.model.state_dict(), averaged, atol=0, rtol=0)


def test_the_average_follows_its_formula_for_weights_and_buffers(monkeypatch):
    expected = {}
    step = Loop._step

    def watched(self, batches, mean_boxes, number, tally):
        live = self.objective.model.state_dict()
        expected.update({key: tensor.clone() for key, tensor in live.items() if key not in expected})
        step(self, batches, mean_boxes, number, tally)
        decay = [1 / 10, 2 / 11, 0.2, 0.2][number]
        for key, tensor in live.items():
            expected[key] = decay * expected[key] + (1 - decay) * tensor if tensor.is_floating_point() else tensor

    monkeypatch.setattr(Loop, "_step", watched)
    fit(ema=0.2, lr=1e-2, lr_backbone=1e-2, lr_drop=9)
    fit(resume="out", epochs=2, lr=1e-2, augmentation="flips")
    assert "backbone.0.body.1.running_mean" in expected
    torch.testing.assert_close(load_file("out/last/model.safetensors"), expected)


def test_best_keeps_the_highest_score_across_a_resume(monkeypatch):
    script_scores(monkeypatch, 0.5, 0.4, 0.6)
    fit()
    fit(resume="out", epochs=2)
    assert not best_is_last()
    fit(resume="out", epochs=3)
    assert best_is_last()


def test_best_is_chosen_again_on_another_validation_set(monkeypatch):
    # Two epochs on the old set; then best, last and a third epoch on the new one.
    script_scores(monkeypatch, 0.9, 0.8, 0.1, 0.2, 0.3)
    fit(epochs=2)
    assert not best_is_last()
    put_coco("data", "val", ["harder.png"])
    fit(resume="out", epochs=3)
    assert best_is_last() and list(read("out/best/split.json")["validation"]) == ["images/harder.png"]


def test_more_epochs_of_letr_renew_its_best_model(monkeypatch):
    monkeypatch.setattr(Logs, "evaluation", lambda *arguments: None)
    settings = SETTINGS | {"model": "letr", "lr_backbone": 0, "batch_size": 4}
    assert command("train", **settings) == 0
    before = Path("out/best/model.safetensors").read_bytes()
    assert command("train", resume="out", epochs=2) == 0
    after = Path("out/best/model.safetensors").read_bytes()
    assert before != after == Path("out/focal/best/model.safetensors").read_bytes()
    coarse = load_file("out/coarse/best/model.safetensors")
    torch.testing.assert_close(fastdetr.from_pretrained("out/best").letr.state_dict(), coarse, atol=0, rtol=0)
    with pytest.raises(FileExistsError, match="holds another run, of letr"):
        fit()


def test_letr_is_refused_in_a_detr_runs_folder():
    fit()
    with pytest.raises(FileExistsError, match="holds another run"):
        fit(model="letr")


def test_a_damaged_validation_image_does_not_lose_the_epoch(monkeypatch):
    image = Path("data/images/val1.png")
    image.write_bytes(image.read_bytes()[:1000])
    with pytest.raises(ValueError, match=r"val1\.png cannot be read"):
        fit()
    put(image)
    monkeypatch.setattr(Loop, "_step", None)  # nothing is trained again
    assert fit()["epoch"] == 0 and best_is_last()


def test_a_signal_during_validation_does_not_lose_the_epoch(monkeypatch):
    with monkeypatch.context() as patches, pytest.raises(SystemExit):
        patches.setattr(validation, "evaluate", lambda *arguments: signal.raise_signal(signal.SIGTERM))
        fit()
    monkeypatch.setattr(Loop, "_step", None)
    assert "test_AP" in fit() and len(read_lines(Path("out/log.txt"))) == 1


def test_validation_classes_that_do_not_match_are_found_before_training():
    put_coco("data", "val", 2, category={"id": 1, "name": "nut"})
    with pytest.raises(ValueError, match=r"knows none of the data's classes \(nut\)"):
        fit()
    assert not Path("out").exists()


def test_a_resumed_model_follows_renumbered_classes():
    fit()
    for split, count in (("train", 4), ("val", 2)):
        put_coco("data", split, count, category={"id": 70, "name": "bolt"})
    fit(resume="out", epochs=2)
    assert read("out/best/config.json")["class_ids"] == read("out/last/config.json")["class_ids"] == [70]


def test_a_second_run_is_kept_out_while_one_is_writing():
    with RunFolder(Path("out")).locked(), pytest.raises(FileExistsError, match="another run is writing to out"):
        fit()
    assert fit()["epoch"] == 0


@pytest.mark.parametrize("name", ["samples.jpg", "curves.png", "log.txt", "run.json", "best/notes.txt"])
def test_a_users_own_file_is_not_overwritten(name):
    put(f"out/{name}", "mine")
    with pytest.raises(FileExistsError, match=f"already has {name.partition('/')[0]}"):
        fit()
    assert snapshot() == {Path("out", name): b"mine"}


def test_a_run_that_failed_before_its_first_checkpoint_can_be_retried(monkeypatch):
    def out_of_memory(*arguments):
        raise MemoryError

    with monkeypatch.context() as patches, pytest.raises(MemoryError):
        patches.setattr(Loop, "_step", out_of_memory)
        fit(batch_size=4)
    assert fit(batch_size=1)["epoch"] == 0


@pytest.mark.parametrize("name", ["model", "augmentation", "optimizer", "precision", "class_loss", "dataset_file"])
def test_a_value_outside_a_settings_choices_is_refused(name):
    with pytest.raises(ValueError, match=f"{name} must be one of .+, .+, got 'other'"):
        TrainConfig(**{name: "other"})


def test_a_failed_save_names_its_file_and_leaves_the_last_checkpoint_whole(monkeypatch):
    def full_disk(contents, file):
        file.write(b"half a file")
        raise OSError(errno.ENOSPC, "No space left on device")

    fit()
    before = snapshot("out/last")
    monkeypatch.setattr(torch, "save", full_disk)
    with pytest.raises(OSError, match=r"^cannot write out/last/checkpoint\.pth: No space left on device$"):
        fit(resume="out", epochs=2)
    assert snapshot("out/last") == before


def test_a_kill_between_a_checkpoint_and_its_model_leaves_last_up_to_date_in_the_end(monkeypatch):
    def killed(*arguments):
        raise SystemExit

    fit()
    with monkeypatch.context() as patches, pytest.raises(SystemExit):
        patches.setattr(Detector, "save_pretrained", killed)
        fit(resume="out", epochs=2)
    fit(resume="out", epochs=2)
    trained = torch.load("out/last/checkpoint.pth", weights_only=False)["model"]
    torch.testing.assert_close(load_file("out/last/model.safetensors"), dict(trained), atol=0, rtol=0)


def test_a_model_that_the_user_saves_in_a_runs_folder_is_scored_on_that_runs_hold_out():
    put_coco("one", "train", 20)
    training = trainer(**SETTINGS | {"backbone": None, "data": "one", "batch_size": 18})
    training.fit()
    training.model.save_pretrained("out/final")
    trainer(eval=True, weights="out/final", data="one", output_dir="scores").fit()
    held_out = {Path(path).name for path in read("out/split.json")["validation"]}
    assert {result["image_id"] for result in read("scores/results.json")} == held_out


def test_a_run_without_its_run_json_resumes_with_the_settings_in_its_checkpoint():
    fit(lr=3e-6)
    Path("out/run.json").unlink()
    trainer(resume="out", output_dir="out", epochs=2).fit()
    assert read("out/run.json")["lr"] == 3e-6

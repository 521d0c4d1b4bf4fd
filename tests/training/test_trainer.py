import argparse
import json
import os
import random
import signal
import subprocess
import sys
import time

import pytest
import torch
from helpers import TINY, tiny_model
from safetensors.torch import load_file
from torchvision.transforms import v2
from toy_data import NAMES, scenes, write_coco

import fastdetr
from fastdetr import TrainConfig, Trainer
from fastdetr.cli import main
from fastdetr.models.detr import DETR
from fastdetr.training.logs import read_lines
from fastdetr.training.run_folder import RunFolder

SMALL = {**TINY, "backbone_weights": "none", "image_size": 64, "epochs": 2, "device": "cpu", "lr_backbone": 0.0}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("data"))


def fit(data, output_dir, **settings):
    return Trainer(TrainConfig(**{"data": data, "output_dir": output_dir, **SMALL, **settings})).fit()


def flags(**settings):
    return [text for name, value in {**SMALL, **settings}.items() for text in (f"--{name}", str(value))]


def weights(folder, name="last"):
    return load_file(folder / name / "model.safetensors")


def test_a_run_learns_and_leaves_models_logs_and_pictures(data, tmp_path):
    settings = dict(
        epochs=25, eval_every=25, lr=1e-3, dropout=0.0, augmentation="none", val_split="train", batch_size=4
    )
    last = fit(data, tmp_path, **settings, tensorboard=True, ema=0.5)
    history = read_lines(tmp_path / "log.txt")
    assert history[-1] == last and last["train_loss"] < 0.7 * history[0]["train_loss"]
    assert {"curves.png", "samples.jpg", "steps.jsonl", "tensorboard"} <= {path.name for path in tmp_path.iterdir()}
    config = fastdetr.from_pretrained(tmp_path / "best").config
    assert (config.class_names, config.class_ids, config.image_size) == (NAMES, [1, 2, 3], 64)
    assert (
        main(
            [
                "evaluate",
                "--weights",
                str(tmp_path / "best"),
                "--data",
                str(data),
                "--split",
                "train",
                "--device",
                "cpu",
                "--output_dir",
                str(tmp_path),
            ]
        )
        == 0
    )
    assert json.loads((tmp_path / "metrics.json").read_text())["AP"] == pytest.approx(last["test_AP"], abs=1e-4)


def test_a_finished_or_different_run_is_not_overwritten(data, tmp_path, caplog):
    fit(data, tmp_path, epochs=1)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    fit(data, tmp_path, epochs=1)
    assert "already finished" in caplog.text
    with pytest.raises(FileExistsError, match="holds another run, with seed 42 and not 1"):
        fit(data, tmp_path, epochs=1, seed=1)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
    assert fit(data, tmp_path, epochs=2, resume=tmp_path / "last")["epoch"] == 1
    assert [entry["epoch"] for entry in read_lines(tmp_path / "log.txt")] == [0, 1]


def test_killed_at_random_moments_it_resumes_to_the_same_weights(data, tmp_path):
    # Saving after every step puts most kills inside a save.
    def command(name):
        return [
            sys.executable,
            "-m",
            "fastdetr",
            "train",
            *flags(data=data, output_dir=tmp_path / name, checkpoint_minutes=0, epochs=4, ema=0.9, log_every=1),
        ]

    environment, rng = os.environ | {"OMP_NUM_THREADS": "1"}, random.Random(0)
    subprocess.run(command("whole"), env=environment, check=True)
    steps = tmp_path / "killed/steps.jsonl"
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT):
        after = len(read_lines(steps)) + 1
        with subprocess.Popen(command("killed"), env=environment) as process:
            while len(read_lines(steps)) < after and process.poll() is None:
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.1))
            process.send_signal(number)
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number
            saved = torch.load(tmp_path / "killed/last/checkpoint.pth", weights_only=False)["position"]
            assert 4 * saved["epoch"] + saved["step_in_epoch"] == read_lines(steps)[-1]["step"]
    subprocess.run(command("killed"), env=environment, check=True)
    for name in ("last", "best"):
        torch.testing.assert_close(
            weights(tmp_path / "killed", name), weights(tmp_path / "whole", name), atol=0, rtol=0
        )
    for name in ("log.txt", "steps.jsonl"):
        assert read_lines(tmp_path / "killed" / name) == read_lines(tmp_path / "whole" / name)


def test_two_ranks_equal_one_that_accumulates(data, tmp_path):
    settings = dict(dropout=0.0, optimizer="sgd", lr=0.1, batch_size=2)
    alone = fit(data, tmp_path / "one", **settings, accumulation_steps=2)
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc_per_node",
        "2",
        "--rdzv_backend",
        "c10d",
        "--rdzv_endpoint",
        "127.0.0.1:0",
        "--local_addr",
        "127.0.0.1",
    ]
    command = [*launcher, "-m", "fastdetr", "train", *flags(data=data, output_dir=tmp_path / "two", **settings)]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), atol=1e-5, rtol=1e-4)
    # Five validation images do not divide by two.
    together = read_lines(tmp_path / "two/log.txt")[-1]
    assert together.pop("test_coco_eval_bbox") == pytest.approx(alone.pop("test_coco_eval_bbox"), abs=1e-4)
    assert together == pytest.approx(alone, abs=1e-3)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_non_finite_steps_are_skipped_and_named_and_a_run_of_them_stops(data, tmp_path, monkeypatch, caplog, optimizer):
    losses, spoilt = DETR.losses, {3}

    def spoiling(self, batch, *more):
        values = losses(self, batch, *more)
        return values | {"loss": values["loss"] * (torch.nan if spoilt & set(batch.indices) else 1)}

    monkeypatch.setattr(DETR, "losses", spoiling)
    assert fit(data, tmp_path / "some", optimizer=optimizer)["train_loss"] < 100
    assert caplog.text.count("0_03.png") == 2 and all(
        tensor.isfinite().all() for tensor in weights(tmp_path / "some").values()
    )
    spoilt.update(range(8))
    with pytest.raises(FloatingPointError, match="steps in a row"):
        fit(data, tmp_path / "all", optimizer=optimizer)
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "all").values())


def test_fine_tuning_keeps_known_classes_and_grows_the_queries(data, tmp_path, caplog):
    start = tiny_model(num_queries=1, num_classes=2, class_names=["Red", "cat"])
    start.save_pretrained(tmp_path / "start")
    trainer = Trainer(
        TrainConfig(
            data=data,
            output_dir=tmp_path / "out",
            weights=tmp_path / "start",
            image_size=64,
            epochs=1,
            lr=0.0,
            device="cpu",
        )
    )
    trainer.fit()
    torch.testing.assert_close(trainer.model.class_embed.weight[2:], start.class_embed.weight[[0, 2]])
    torch.testing.assert_close(trainer.model.query_embed.weight[:1], start.query_embed.weight)
    assert "from 2 to 3 classes; 1 keep" in caplog.text and "queries go from 1 to 50" in caplog.text


def test_an_original_command_line_resumes_an_original_checkpoint(data, tmp_path):
    settings = {name: value for name, value in SMALL.items() if name != "lr_backbone"}
    model, _, _ = fastdetr.build_model(argparse.Namespace(**settings))
    groups = [
        [p for name, p in model.named_parameters() if ("backbone" in name) == side and p.requires_grad]
        for side in (False, True)
    ]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups])
    sum(value.sum() for value in list(model(torch.randn(1, 3, 64, 64)).values())[:2]).backward()
    optimizer.step()
    original = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "lr_scheduler": {},
        "epoch": 199,
        "args": argparse.Namespace(**settings),
    }
    torch.save(original, tmp_path / "theirs.pth")

    common = [
        "train",
        *flags(coco_path=data, resume=tmp_path / "theirs.pth", epochs=201, lr_backbone=1e-5, num_workers=0),
    ]
    assert main([*common, "--output_dir", str(tmp_path / "out")]) == 0
    (entry,) = read_lines(tmp_path / "out/log.txt")
    terms = [
        f"{term}{layer}{scaled}"
        for term in ("loss_ce", "loss_bbox", "loss_giou")
        for layer in ("", "_0")
        for scaled in ("", "_unscaled")
    ]
    terms += [
        "loss",
        "class_error",
        "class_error_unscaled",
        "cardinality_error_unscaled",
        "cardinality_error_0_unscaled",
    ]
    assert {f"{side}_{term}" for side in ("train", "test") for term in terms} | {"n_parameters"} <= entry.keys()
    assert (entry["epoch"], len(entry["test_coco_eval_bbox"]), entry["train_lr"]) == (200, 12, pytest.approx(1e-5))
    ours = torch.load(tmp_path / "out/checkpoint.pth", weights_only=False)
    optimizer.load_state_dict(ours["optimizer"])
    assert ours["epoch"] == 200 and optimizer.state[groups[1][0]]["step"] == 5
    assert main([*common, "--eval", "--no_aux_loss", "--output_dir", str(tmp_path / "eval")]) == 0
    assert (tmp_path / "eval/metrics.json").exists()


class OwnBackbone(torch.nn.Sequential):
    num_channels = 8

    def __init__(self):
        super().__init__(torch.nn.Conv2d(3, 8, 16, 16), torch.nn.BatchNorm2d(8))


def test_a_users_dataset_transforms_and_backbone(tmp_path):
    class Shapes(list):
        classes = NAMES

    dataset = Shapes(
        (image, {"labels": [o[0] for o in objects], "boxes": [o[1:] for o in objects]})
        for _, image, objects in scenes(6, 0)
    )
    transforms = v2.Compose(
        [v2.RandomZoomOut(side_range=(1, 1.5)), v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes()]
    )
    config = TrainConfig(output_dir=tmp_path, **{**SMALL, "backbone": None, "lr_backbone": None})
    trainer = Trainer(config, train_data=dataset, transforms=transforms, backbone=OwnBackbone())
    trainer.fit()
    loaded = fastdetr.from_pretrained(tmp_path / "last", backbone=OwnBackbone())
    torch.testing.assert_close(loaded.state_dict(), trainer.model.state_dict())
    assert loaded.config.class_names == NAMES
    with pytest.raises(ValueError, match="backbone=module"):
        fastdetr.from_pretrained(tmp_path / "last")


def test_only_the_mask_head_trains_on_frozen_weights(data, tmp_path):
    start = tiny_model(hidden_dim=128, nheads=8, class_names=NAMES)
    start.save_pretrained(tmp_path / "start")
    last = fit(
        data, tmp_path / "out", masks=True, frozen_weights=tmp_path / "start", hidden_dim=128, nheads=8, epochs=1
    )
    trained = fastdetr.from_pretrained(tmp_path / "out/best")
    torch.testing.assert_close(trained.detr.state_dict(), start.state_dict(), atol=0, rtol=0)
    assert len(last["test_coco_eval_masks"]) == 12 and last["train_loss_dice"] > 0


def test_letr_runs_its_stages_in_turn_and_resumes_in_any(data, tmp_path, monkeypatch):
    save = RunFolder.save

    def interrupted(self, *arguments, **options):
        if self.path.name == "fine":
            raise KeyboardInterrupt
        save(self, *arguments, **options)

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(RunFolder, "save", interrupted)
        fit(data, tmp_path, model="letr", epochs=1)
    coarse = (tmp_path / "coarse/last/checkpoint.pth").stat().st_mtime_ns
    assert "test_sAP10" in fit(data, tmp_path, model="letr", epochs=1)
    assert (tmp_path / "coarse/last/checkpoint.pth").stat().st_mtime_ns == coarse
    final = fastdetr.from_pretrained(tmp_path / "best")
    torch.testing.assert_close(final.letr.state_dict(), weights(tmp_path / "coarse", "best"), atol=0, rtol=0)
    assert fastdetr.Predictor(final, threshold=0)(data / "val2017/1_00.png")[0]["lines"].shape == (10, 4)
    for named in ({}, {"resume": tmp_path}, {"weights": tmp_path / "best"}):
        trainer = Trainer(TrainConfig(data=data, output_dir=tmp_path, model="letr", eval=True, device="cpu", **named))
        assert "test_sAP10" in trainer.fit()
        torch.testing.assert_close(trainer.model.state_dict(), final.state_dict(), atol=0, rtol=0)


def test_evaluating_without_trained_weights_is_refused(data, tmp_path):
    with pytest.raises(ValueError, match="no trained model to evaluate"):
        fit(data, tmp_path, eval=True)
    tiny_model().save_pretrained(tmp_path / "boxes")
    with pytest.raises(ValueError, match="is a detr model, so there is no trained letr to evaluate"):
        fit(data, tmp_path, eval=True, model="letr", weights=tmp_path / "boxes")


@pytest.mark.parametrize("model", ["faster_rcnn", "retinanet", "fast_rcnn", "rcnn"])
def test_each_baseline_trains_and_reloads_to_the_same_predictions(tmp_path, monkeypatch, model):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    data = write_coco(tmp_path / "data", train=2, val=1)
    config = TrainConfig(
        data=data,
        output_dir=tmp_path / "out",
        model=model,
        backbone="resnet18",
        backbone_weights="none",
        image_size=64,
        epochs=1,
        lr=1e-5,
    )
    trainer = Trainer(config)
    assert trainer.fit()["train_loss"] > 0
    live, stored = (
        fastdetr.Predictor(source, threshold=0)(data / "val2017/1_00.png")[0]
        for source in (trainer.model, tmp_path / "out/last")
    )
    assert live.pop("names") == stored.pop("names")
    torch.testing.assert_close(live, stored)


def test_the_papers_recipe_resumes_from_an_epochs_last_step(data, tmp_path, monkeypatch):
    def killed(self, *arguments):
        raise KeyboardInterrupt

    settings = dict(coco_path=data, epochs=1, batch_size=8, checkpoint_minutes=0)
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr("fastdetr.training.validation.Validation.run", killed)
        fit(None, tmp_path, **settings)
    assert fit(None, tmp_path, **settings)["test_loss"] > 0

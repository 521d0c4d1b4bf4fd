import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import tiny_model
from toy_data import NAMES, scenes, write_coco

from fastdetr.cli import main

ROOT = Path(__file__).parents[1]
AWKWARD_NAMES = ["../up", r"$\nonsense{$", "<b>é\n"]


def run(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    tiny_model(image_size=64, max_size=107, class_names=AWKWARD_NAMES, class_ids=["x", "y", "z"]).save_pretrained(
        folder
    )
    return folder


def test_predict_keeps_images_that_share_a_name_and_never_replaces_an_input(weights, tmp_path):
    for folder, (_, image, _) in zip("ab", scenes(2, 0), strict=True):
        (tmp_path / folder).mkdir()
        image.save(tmp_path / folder / "photo.JPG")
    for _ in range(2):
        assert (
            run(
                "predict",
                tmp_path,
                "--weights",
                weights,
                "--output_dir",
                tmp_path / "a",
                "--threshold",
                0,
                "--attention",
                "--points",
                5,
                5,
            )
            == 0
        )
    entries = json.loads((tmp_path / "a/predictions.json").read_text())
    assert [Path(entry["image"]).parent.name for entry in entries] == ["a", "b"]
    assert (
        len({(tmp_path / "a" / entry[kind]).read_bytes() for entry in entries for kind in ("overlay", "attention")})
        == 4
    )
    assert all(
        AWKWARD_NAMES["xyz".index(found["label"])] == found["name"]
        for entry in entries
        for found in entry["detections"]
    )


def test_evaluate_reports_in_the_datas_own_ids_and_names(weights, tmp_path):
    def rename(contents):
        for category, name in zip(contents["categories"], reversed(AWKWARD_NAMES), strict=True):
            category["name"] = name

    assert (
        run(
            "evaluate",
            "--weights",
            weights,
            "--data",
            write_coco(tmp_path / "data", change=rename),
            "--output_dir",
            tmp_path / "out",
        )
        == 0
    )
    per_class = json.loads((tmp_path / "out/metrics.json").read_text())["per_class"]
    assert per_class and all(entry["name"] == AWKWARD_NAMES[3 - entry["id"]].strip() for entry in per_class)
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert len(results) == 50 and {result["category_id"] for result in results} <= {1, 2, 3}
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "metrics.json",
        "results.json",
        "precision_recall.png",
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("predict nowhere.jpg", "nowhere.jpg is missing"),
        ("predict data/annotations", "holds no images"),
        ("predict data/annotations/instances_val2017.json", "cannot be read"),
        ("predict data --weights nothing.pth", "no weights at nothing.pth"),
        ("predict data --weights WEIGHTS --device tpu", "device must be like"),
        ("evaluate --data nowhere", "nowhere does not exist"),
        ("evaluate --data data/val2017", "holds no COCO JSON"),
        ("evaluate --data data --weights WEIGHTS --split test", "has no test split; it has train2017, val2017"),
        ("evaluate --data data --weights WEIGHTS", f"knows none of the data's classes ({', '.join(NAMES)})"),
        ("train --output_dir out", "give data"),
        ("train --data data", "needs an output_dir"),
        ("train --data data --output_dir out --epochs 0", "epochs must be at least 1"),
        ("export --weights WEIGHTS --format onnx --output data", "already exists"),
        ("bench --only nothing", "no workload matches"),
    ],
)
def test_bad_input_gets_one_line_and_a_failing_exit(weights, tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(write_coco(tmp_path / "data").parent)
    assert run(*arguments.replace("WEIGHTS", str(weights)).split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and cause in line


def test_help_does_not_import_torch():
    code = (
        "import sys, fastdetr.cli\ntry: fastdetr.cli.main(['train', '--help'])\nfinally: print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("False\n")


def test_bench_checks_and_times(tmp_path, capsys):
    assert run("bench", "--quick", "--only", "detr batch 8 trained", "--csv", tmp_path / "out.csv") == 0
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [(row["op"], row["provider"]) for row in rows][:3] == [
        ("linear_assignment", "fastdetr"),
        ("linear_assignment", "scipy"),
        ("criterion", "fastdetr"),
    ]
    assert re.search(r"\dx +scipy +(C\+\+|CUDA)", capsys.readouterr().out)


def test_bench_fails_on_a_wrong_result(monkeypatch, capsys):
    from fastdetr.bench import matching

    monkeypatch.setattr(matching, "_cost", lambda *arguments, right=matching._cost: right(*arguments) + 1)
    assert run("bench", "--quick", "--only", "match_cost") == 1 and "MISMATCH" in capsys.readouterr().out


def test_bench_gives_json_for_one_op(capsys):
    assert run("bench", "--quick", "--op", "match_cost", "--json") == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert [timing["provider"] for timing in row["timings"]] == ["fastdetr", "torch"]
    assert row["timings"][0]["runs"] == row["timings"][1]["runs"]


@pytest.mark.parametrize("op", ["inference", "training_step", "detector"])
def test_bench_checks_the_whole_models_that_it_times(op, monkeypatch):
    from fastdetr.bench import detectors, inference, training
    from fastdetr.bench.inputs import Inputs
    from fastdetr.ops.registry import OPS

    cpu = torch.device("cpu")
    if op == "inference":
        case = inference._case([(64, 96)], 1, cpu)
    elif op == "training_step":
        case = training._case(Inputs(), training._Setting(tiny_model(image_size=64, num_classes=91).config, 2, 1), cpu)
    else:
        monkeypatch.setattr(detectors, "ModelConfig", lambda architecture: tiny_model(image_size=64).config)
        case = detectors.workload("detr").case(cpu)
    case.check()
    right = OPS["attention"].reference
    monkeypatch.setattr(OPS["attention"], "cpu", lambda inputs: 0.5 * right(inputs))
    with pytest.raises(AssertionError):
        case.check()


def test_the_coco_model_finds_what_is_in_a_real_image(test_data, coco_weights, tmp_path):
    assert (
        run(
            "predict",
            test_data / "data/coco/val2017/000000519611.jpg",
            "--weights",
            coco_weights,
            "--output_dir",
            tmp_path,
        )
        == 0
    )
    (bear,) = json.loads((tmp_path / "predictions.json").read_text())[0]["detections"]
    assert (bear["label"], bear["name"]) == (23, "bear") and bear["box"] == pytest.approx([144, 113, 507, 385], abs=12)


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example(example, tmp_path):
    assert subprocess.check_output([sys.executable, example], cwd=tmp_path, text=True).strip()

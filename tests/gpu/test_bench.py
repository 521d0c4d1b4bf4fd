"""`fastdetr bench` on `cuda`. Only a real card's times mean anything, so none is asserted."""

import json

import pytest
import torch
from helpers import tiny_model

from fastdetr.bench import inference, training
from fastdetr.bench.inputs import Inputs
from fastdetr.bench.measure import warm_up
from fastdetr.cli import main

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("reference_values")]


def test_an_op_is_timed_eagerly_and_as_a_graph_unless_it_waits(capsys):
    assert main(["bench", "--only", "(add_layer_norm 1700 |assignment detr batch 2 trained)", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    replayed = {(row["op"], own["provider"]): own["replay_ms"] is not None for row in rows for own in row["timings"]}
    assert replayed == {
        ("linear_assignment", "fastdetr"): True,
        ("linear_assignment", "scipy"): False,
        ("add_layer_norm", "fastdetr"): True,
        ("add_layer_norm", "torch"): True,
    }


@pytest.mark.parametrize("op", ["inference", "training_step"])
def test_whole_models_pass_their_checks_and_run(op, monkeypatch):
    gpu = torch.device("cuda", torch.cuda.current_device())
    config = tiny_model(image_size=64, num_classes=91).config
    monkeypatch.setattr(training, "_GPU_STEPS", 1)
    monkeypatch.setattr(inference, "seeded_model", lambda _, device: training.seeded_model(config, device))
    monkeypatch.setattr(inference, "bucket_grid", lambda _: 32)
    if op == "inference":
        case = inference._case([(64, 90)], 1, gpu)
    else:
        case = training._case(Inputs(), training._Setting(config, batch_size=2, cpu_steps=1), gpu)
    case.check()
    assert all(warm_up(case, name, gpu).replay is None for name in list(case.providers)[:2])

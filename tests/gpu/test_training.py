import copy
import json
import os
import subprocess
from pathlib import Path

import pytest
import simulated_gpu
import torch
from helpers import TINY, as_outputs, detr_criterion, random_boxes, random_targets, tiny_model
from simulated_gpu.relay import RUN
from toy_data import write_coco

import fastdetr
from fastdetr import Targets, TrainConfig, Trainer
from fastdetr.config import LossConfig
from fastdetr.data.batching import collate
from fastdetr.ops.registry import OPS
from fastdetr.runtime.graphs import Graphs
from fastdetr.training.loop import Loop
from fastdetr.training.objective import GraphedObjective, Objective

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("reference_values")]
GPU = torch.device("cuda", 0)


def batch_of(size, counts):
    images = [torch.randint(256, (3, size - 5 * n, size - 9), dtype=torch.uint8) for n in range(len(counts))]
    return collate(images, random_targets(counts, 3, "cpu"), [], [], grid=32).to("cuda")


def objective_of(dtype=torch.float32, **settings):
    model = tiny_model(dec_layers=1, **settings).cuda()
    model.backbone.requires_grad_(False)
    model.backbone[0].body.layer2[0].requires_grad_(True)
    return Objective(model, model.build_criterion(LossConfig()).cuda(), dtype)


def gradients_of(objective):
    return [parameter.grad for parameter in objective.parameters() if parameter.requires_grad]


def three_boxes():
    return torch.full((), 3.0, device="cuda")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("data"), val=2)


@pytest.fixture
def replays(monkeypatch):
    """A list that grows with each replay."""
    calls, replay = [], Graphs._replay
    monkeypatch.setattr(Graphs, "_replay", lambda *arguments: calls.append(None) or replay(*arguments))
    return calls


def fit(data, output_dir, **settings):
    small = {**TINY, "backbone_weights": "none", "image_size": 64, "lr_backbone": 0.0, "num_workers": 0, "epochs": 1}
    return Trainer(TrainConfig(data=data, output_dir=output_dir, device="cuda", **small | settings)).fit()


def test_graphed_steps_with_dropout_and_accumulation_are_the_eager_ones(replays):
    eager = objective_of(dropout=0.2)
    graphed = GraphedObjective(copy.deepcopy(eager))
    cases = [(64, [1, 2]), (60, [3, 0]), (96, [0, 0]), (90, [2, 2]), (58, [5, 1]), (92, [1, 1])]
    batches = [batch_of(size, counts) for size, counts in cases]
    results = []
    for objective in (eager, graphed):
        torch.manual_seed(1)
        optimizer, logs = torch.optim.SGD(objective.parameters(), 1e-3), []
        for first in range(0, len(batches), 2):
            for batch in batches[first : first + 2]:
                loss, logged = objective(batch, three_boxes() + first)
                (loss / 2).backward()
                logs.append(logged)
            optimizer.step()
            optimizer.zero_grad()
        results.append([*logs, *objective.parameters()])
    assert len(graphed.graphs) == len(replays) == 2
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_a_graphs_weights_cast_together_give_autocasts_own_gradients():
    eager, batch = objective_of(torch.bfloat16, dropout=0.0), batch_of(64, [2, 1])
    graphed = GraphedObjective(copy.deepcopy(eager))
    assert graphed.cast_names and not any("embed" in name or "norm" in name for name in graphed.cast_names)
    for objective in (eager, graphed, graphed, graphed):  # the last is a replay
        objective.zero_grad()
        objective(batch, three_boxes())[0].backward()
    assert len(graphed.graphs) == 1
    torch.testing.assert_close(gradients_of(graphed), gradients_of(eager))


def test_weights_folded_together_give_the_gradients_of_those_folded_one_by_one():
    body, images = tiny_model().backbone_body().cuda(), torch.randn(1, 3, 32, 32, device="cuda")
    trained = [parameter for parameter in body.parameters() if parameter.requires_grad]
    results = []
    for name in ("auto", "reference"):
        with fastdetr.backend(name):
            results.append(torch.autograd.grad(body(images)[-1].square().mean(), trained))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_each_replay_has_fresh_dropout_and_overwrites_the_last_ones_gradients():
    graphed, batch = GraphedObjective(objective_of(dropout=0.3)), batch_of(64, [2, 1])
    losses = [graphed(batch, three_boxes())[0] for _ in range(4)]
    assert len({loss.item() for loss in losses}) == 4 and len(graphed.graphs) == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        losses[2].backward()


def test_without_its_graphs_a_step_is_the_eager_one_and_drops_their_padding():
    graphed, batch = GraphedObjective(objective_of(dropout=0.0)), batch_of(50, [2, 1])
    shapes, results = [], []
    graphed.eager.model.backbone.register_forward_pre_hook(lambda _, given: shapes.append(given[0].tensors.shape[2:]))
    for _ in range(2):
        graphed(batch, three_boxes())[0].backward()
        results.append(gradients_of(graphed))
        graphed.zero_grad()
        graphed.graphs.disable("a test asks for it")
    assert shapes == [(64, 64), (50, 41)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_a_card_without_triton_replays_the_references(monkeypatch, replays):
    for op in OPS.values():
        if op.language == "Triton":
            monkeypatch.setattr(op, "why_no_kernel", lambda device: "Triton is not installed")
    graphed, batch = GraphedObjective(objective_of(dropout=0.0)), batch_of(64, [2, 1])
    first, _, replayed = [graphed(batch, three_boxes())[1] for _ in range(3)]
    assert len(replays) == 1
    torch.testing.assert_close(replayed, first)


def test_what_cannot_be_captured_is_known_beforehand(monkeypatch):
    assert objective_of(torch.bfloat16).can_be_captured(GPU)
    assert not objective_of(torch.float16).can_be_captured(GPU)
    assert not objective_of(position_embedding="learned").can_be_captured(GPU)
    monkeypatch.setattr(OPS["linear_assignment"], "why_no_kernel", lambda device: "it was built without nvcc")
    assert not objective_of().can_be_captured(GPU)


def test_without_the_cuda_solver_training_tries_no_capture(data, tmp_path, monkeypatch):
    monkeypatch.setattr(OPS["linear_assignment"], "why_no_kernel", lambda device: "it was built without nvcc")
    monkeypatch.delattr(Graphs, "run")
    assert fit(data, tmp_path, batch_size=4)["train_loss"] > 0


def test_a_graphed_bf16_run_with_a_resume_follows_an_eager_one(data, tmp_path, replays):
    settings = {"batch_size": 2, "accumulation_steps": 2, "dropout": 0.0, "augmentation": "flips", "lr_drop": 9}
    settings |= {"warmup_steps": 0, "eval_every": 3}
    eager = fit(data, tmp_path / "eager", epochs=3, cuda_graphs=False, **settings)
    assert not replays
    fit(data, tmp_path / "graphed", epochs=1, **settings)
    graphed = fit(data, tmp_path / "graphed", epochs=3, resume=tmp_path / "graphed", **settings)
    assert replays and graphed["train_loss"] == pytest.approx(eager["train_loss"], rel=0.02)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_trainers_steps_do_not_wait_once_warm(data, tmp_path, monkeypatch, waits_raise, replays, precision):
    steps, step = [], Loop._step

    def strict_from_the_third(*arguments):
        steps.append(None)
        if len(steps) < 3:
            return step(*arguments)
        with waits_raise():
            return step(*arguments)

    monkeypatch.setattr(Loop, "_step", strict_from_the_third)
    settings = {"batch_size": 8, "augmentation": "none", "epochs": 3, "eval_every": 3, "num_workers": None}
    assert fit(data, tmp_path, precision=precision, **settings)["train_loss"] > 0
    assert len(steps) == 3 and len(replays) == (precision == "bf16")


def test_a_finished_run_frees_its_graphs_at_once(data, tmp_path, replays, no_garbage_collection):
    from fastdetr.runtime import graphs

    torch.optim.SGD([torch.zeros(1)])  # the first optimiser imports torch._dynamo, which keeps its callers' frames
    fit(data, tmp_path, batch_size=8, augmentation="none", epochs=3, eval_every=3)
    assert replays and not graphs._enabled


@pytest.mark.simulated
def test_detr_r50_finishes_an_epoch_and_its_evaluation_with_graphs_on_a_small_card():
    command = [*RUN, Path(__file__).with_name("epoch_memory.py"), "--batch_size", "4", "--steps", "12"]
    card = {"SIMULATED_GPU_VALUES": "0", "SIMULATED_GPU_GIB": "6"}
    report = json.loads(subprocess.check_output(command, env=os.environ | card))
    assert report["finished"] and report["captures"] > 0


@pytest.mark.parametrize(("dtype", "packed"), [(torch.float16, False), (torch.bfloat16, True)])
def test_model_matcher_criterion_and_backward_never_wait(dtype, packed, waits_raise):
    model, criterion, targets = tiny_model().cuda(), detr_criterion(3, 2), random_targets([3, 0], 3)
    images = [torch.randn(3, 70, 90).cuda(), torch.randn(3, 100, 64).cuda()]
    with waits_raise():
        with torch.autocast("cuda", dtype):
            outputs = model(images)
            loss = criterion.total(criterion(outputs, Targets.from_list(targets) if packed else targets))
            pairs = criterion.matcher(outputs, targets)
        loss.backward()
    assert loss.isfinite() and [len(queries) for queries, _ in pairs] == [3, 0]
    assert all(gradient.isfinite().all() for gradient in gradients_of(model))


@pytest.mark.simulated
def test_the_criterion_is_a_handful_of_launches_at_any_size():
    def launches(layers, images):
        logits = [torch.randn(images, 100, 92, device="cuda", requires_grad=True) for _ in range(layers)]
        boxes = [random_boxes(images, 100).requires_grad_() for _ in range(layers)]
        criterion, targets = detr_criterion(91, layers), random_targets(range(1, images + 1), 91)
        for _ in range(2):
            with simulated_gpu.count() as counts:
                torch.autograd.grad(criterion.total(criterion(as_outputs(logits, boxes), targets)), logits + boxes)
        assert counts.waits == 0
        return counts.launches

    assert launches(2, 2) == launches(6, 32) <= 23


def one_rank(rank, store):
    torch.cuda.set_device(rank)
    torch.distributed.init_process_group("nccl", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    eager = objective_of(dropout=0.0)
    graphed = GraphedObjective(copy.deepcopy(eager))
    wrapped = [torch.nn.parallel.DistributedDataParallel(each, broadcast_buffers=False) for each in (eager, graphed)]
    torch.manual_seed(rank)
    for step, size in enumerate([(64, 64, 64, 64), (64, 96, 96, 96)][rank]):  # the ranks capture at different steps
        if (rank, step) == (0, 3):
            graphed.graphs.disable("a test asks for it")
        batch = batch_of(size, [1 + rank, 2])
        for objective in wrapped:
            objective(batch, three_boxes())[0].backward()
    torch.testing.assert_close(gradients_of(graphed), gradients_of(eager), atol=1e-3, rtol=1e-3)
    assert len(graphed.graphs) == rank
    torch.distributed.destroy_process_group()


def test_two_ranks_on_two_gpus_share_their_graphs_gradients(tmp_path, monkeypatch, second_gpu):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(one_rank, (tmp_path / "store",), nprocs=2)

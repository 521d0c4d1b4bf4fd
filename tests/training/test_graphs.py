"""CUDA graphs. Without a GPU a recording of the dispatched ops stands in: like a graph, it replays
no Python, keeps the addresses it saw, and cannot read a value on the host."""

import copy

import pytest
import torch
from helpers import DEVICE, random_targets, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from toy_data import scenes

import fastdetr
from fastdetr.config import LossConfig
from fastdetr.data.batching import collate
from fastdetr.runtime import graphs
from fastdetr.training.objective import GraphedObjective, Objective


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise RuntimeError("operation not permitted when stream is capturing")
        self.calls.append((op, args, kwargs or {}, op(*args, **(kwargs or {}))))
        return self.calls[-1][3]

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class TapeRecorder:
    def run(self, function):
        return function()

    def record(self, function):
        with Tape() as tape:
            outputs = function()
        return tape.replay, tree_map_only(torch.Tensor, torch.Tensor.detach, outputs)


def recorder():
    return graphs.CudaRecorder(DEVICE) if DEVICE.type == "cuda" else TapeRecorder()


@pytest.fixture
def capturable(monkeypatch):
    """On the CPU: the paths that a GPU takes, with the references in place of the slow interpreter."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda self: False))
        monkeypatch.setattr(fastdetr.runtime.backends, "_backend", "reference")
        monkeypatch.setattr(fastdetr.ops.machinery.library, "_is_traced", lambda tensor: True)


def batch_of(size, counts):
    images = [torch.randint(256, (3, size - 5 * n, size - 9), dtype=torch.uint8) for n in range(len(counts))]
    return collate(images, random_targets(counts, 3, "cpu"), [], [], grid=32).to(DEVICE)


def objectives(dropout):
    model = tiny_model(dropout=dropout, dec_layers=1).to(DEVICE)
    eager = Objective(model, model.build_criterion(LossConfig()).to(DEVICE), torch.float32)
    return eager, GraphedObjective(copy.deepcopy(eager), recorder())


def test_graphed_steps_with_accumulation_follow_eager_ones(capturable):
    batches = [
        batch_of(size, counts)
        for size, counts in [(64, [1, 2]), (60, [3, 0]), (96, [0, 0]), (58, [5, 1]), (90, [2, 2]), (63, [1, 1])]
    ]
    results = []
    for objective in (pair := objectives(0.0)):
        optimizer, logs = torch.optim.SGD(objective.parameters(), 1e-3), []
        for first in range(0, len(batches), 2):
            for batch in batches[first : first + 2]:
                loss, logged = objective(batch, torch.tensor(1.0 + first, device=DEVICE))
                (loss / 2).backward()
                logs.append(logged)
            optimizer.step()
            optimizer.zero_grad()
        results.append([*logs, *objective.parameters()])
    assert len(pair[1].graphed.graphs) == 2
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_each_replay_has_fresh_dropout(capturable):
    graphed, batch = objectives(0.3)[1], batch_of(64, [2, 1])
    losses = {graphed(batch, torch.tensor(3.0, device=DEVICE))[0].item() for _ in range(4)}
    assert len(losses) == 4 and len(graphed.graphed.graphs) == 1


def test_the_predictor_replays_its_buckets(capturable):
    model, images = tiny_model(image_size=64, max_size=107), [image for _, image, _ in scenes(7, 0)]
    eager, graphed = (
        fastdetr.Predictor(model, threshold=0, precision="fp32", batch_size=1, cuda_graphs=False) for _ in range(2)
    )
    graphed.graphed = graphs.Graphed(graphed._infer_tensors, recorder())
    torch.testing.assert_close(
        *([result["boxes"] for result in predictor(images)] for predictor in (eager, graphed)), atol=1e-2, rtol=0
    )
    assert len(graphed.graphed.graphs) == 3


def test_a_failed_capture_is_said_once_and_runs_eagerly(caplog):
    graphed = graphs.Graphed(lambda x: [x * x.sum().item() + 0 * torch.rand_like(x)], recorder())
    assert [graphed(torch.full((2,), n, device=DEVICE))[0][0].item() for n in (1.0, 2.0, 3.0, 4.0)] == [2, 8, 18, 32]
    assert caplog.text.count("without CUDA graphs") == 1


def test_the_number_of_graphs_is_bounded():
    graphed = graphs.Graphed(lambda x: [x + 1], recorder())
    for size in [*range(1, 70)] * 3:
        assert graphed(torch.full((size,), size, device=DEVICE))[0].tolist() == [size + 1] * size
    assert len(graphed.graphs) == 64


def one_rank(rank, store):
    if DEVICE.type == "cpu":
        torch.Tensor.is_cpu = property(lambda self: False)
        fastdetr.ops.machinery.library._is_traced = lambda tensor: True
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    wrapped = [
        torch.nn.parallel.DistributedDataParallel(objective, broadcast_buffers=False) for objective in objectives(0.0)
    ]
    torch.manual_seed(rank)
    # The ranks capture at different steps.
    for size in [(64, 64, 64), (64, 96, 96)][rank]:
        batch = batch_of(size, [1 + rank, 2])
        for objective in wrapped:
            with fastdetr.backend("reference" if DEVICE.type == "cpu" else "auto"):
                objective(batch, torch.tensor(3.0, device=DEVICE))[0].backward()
    torch.testing.assert_close(
        *([p.grad for p in objective.parameters() if p.requires_grad] for objective in wrapped), atol=1e-4, rtol=1e-3
    )
    assert len(wrapped[1].module.graphed.graphs) == 1


def test_graphs_combine_with_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(one_rank, (tmp_path / "store",), nprocs=2)

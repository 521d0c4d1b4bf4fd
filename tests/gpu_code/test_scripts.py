"""The scripts that are run on a GPU machine."""

import gc
import importlib
import json
import sys
import time
from pathlib import Path

import pytest
import torch

from fastdetr.bench.measure import warm_up
from fastdetr.bench.workload import Case
from fastdetr.ops.registry import OPS
from fastdetr.runtime.graphs import Graphs


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def test_gpu_check_tells_the_most_in_five_minutes_and_ends_in_25(script):
    stages = script("gpu_check").stages("out", gpu=True)
    seconds = [stage.seconds for stage in stages.values()]
    assert list(stages)[:4] == ["build", "doctor", "steps", "headline"]
    assert sum(seconds[:4]) <= 5 * 60 and sum(seconds) <= 25 * 60
    words = [word for stage in stages.values() for command in stage.commands for word in command]
    paths = [word for word in words if word.startswith(("tests/", "benchmarks/"))]
    assert paths and all((script("gpu_check").ROOT / path).exists() for path in paths)


def test_gpu_check_stops_a_stage_at_its_deadline(script, tmp_path):
    gpu_check = script("gpu_check")
    endless = gpu_check.Stage(1, [[sys.executable, "-c", "import time; time.sleep(600)"]])
    assert gpu_check.run_stage(endless, time.monotonic() + 0.1, tmp_path / "log") == "timed out"


def test_gpu_check_fails_if_the_extension_does_not_build(script, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    assert script("gpu_check").main(["build", "--output_dir", str(tmp_path)]) == 1
    assert json.loads((tmp_path / "stages.json").read_text())["build"]["outcome"] == "failed"
    assert "cmake" in (tmp_path / "build.log").read_text()


@pytest.mark.gpu
def test_tuning_does_not_write_a_tiling_that_is_fastest_but_wrong(script, monkeypatch):
    tune, op, written = script("tune"), OPS["match_cost"], []
    tables = {"default": tune.tiling.tables()["default"]}
    default, wrong, *_ = tune.candidates("match_cost", tables["default"]["match_cost"])

    def in_use():
        return tune.tiling.tiling("match_cost", tune.DEVICE)

    monkeypatch.setattr(tune.tiling, "tables", lambda: tables)
    monkeypatch.setattr(tune, "has_real_gpu", lambda: True)
    monkeypatch.setattr(tune, "milliseconds", lambda call: 1 if in_use() == wrong else 2)
    monkeypatch.setattr(tune, "write", lambda path: written.append(in_use()))
    monkeypatch.setattr(op, "kernel", lambda inputs, right=op.kernel: right(inputs) + (in_use() == wrong))
    tune.main(only="^match_cost$")
    assert written == [default]


@pytest.mark.gpu
@pytest.mark.simulated
def test_the_simulated_gpu_is_not_tuned_for(script):
    with pytest.raises(SystemExit, match="real GPU"):
        script("tune").main()


@pytest.mark.gpu
def test_measured_memory_includes_the_graphs_pool():
    gpu = torch.device("cuda", 0)

    def provider():
        graphs, x = Graphs(gpu), torch.ones(1, device=gpu)
        for _ in range(2):
            graphs.run(lambda x: [x + x.new_empty(100 << 20, dtype=torch.uint8)[:1].zero_()], x)
        # Beside the pool, in which nothing large counts as allocated any more.
        return lambda: (len(graphs), x.new_empty(50 << 20, dtype=torch.uint8))

    case = Case({"ours": provider}, lambda: None, is_one_op=False)
    gc.collect()
    torch.cuda.empty_cache()
    left_by_earlier_tests = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    assert warm_up(case, "ours", gpu).peak_bytes + left_by_earlier_tests >= 150 << 20

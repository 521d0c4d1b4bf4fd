"""The CUDA solver's own source, run on the CPU under the sanitizers."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from assignment_cases import KINDS, assert_optimal, batches, ragged
from hypothesis import given, settings

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "csrc"
pytestmark = pytest.mark.skipif(not shutil.which("g++") or platform.system() != "Linux", reason="needs g++ on Linux")
algorithms = pytest.mark.parametrize("auction", [False, True])


def build(folder, sanitizer, sources=SOURCES):
    program = folder / "solver"
    flags = ["-std=c++17", "-O1", "-g", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", f"-I{sources}"]
    subprocess.run(["g++", *flags, HERE / "emulated_solver.cpp", "-o", program], check=True)

    def solve(cost, counts, auction):
        header = np.array([*cost.shape, cost.dtype == np.float64, auction, *counts], np.int64)
        # ThreadSanitizer cannot start under every kernel's address randomisation.
        command = ["setarch", platform.machine(), "-R", program] if sanitizer == "thread" else [program]
        done = subprocess.run(command, input=header.tobytes() + cost.mT.tobytes(), capture_output=True, timeout=300)
        if done.returncode:
            raise RuntimeError(done.stderr.decode())
        split = 8 * cost[:, 0].size
        return np.frombuffer(done.stdout[:split], np.int64).reshape(len(cost), -1), np.frombuffer(
            done.stdout[split:], np.int32
        )

    return solve


@pytest.fixture(scope="module")
def with_memory_checks(tmp_path_factory):
    return build(tmp_path_factory.mktemp("address"), "address,undefined")


@pytest.fixture(scope="module")
def with_race_checks(tmp_path_factory):
    return build(tmp_path_factory.mktemp("thread"), "thread")


@algorithms
@settings(max_examples=30)
@given(batches(30))
def test_total_cost_is_scipys(with_memory_checks, auction, batch):
    assert_optimal(*batch, *with_memory_checks(*batch, auction))


@algorithms
@pytest.mark.parametrize("kind", KINDS)
def test_no_races(with_race_checks, kind, auction):
    batch = ragged(np.random.default_rng(1), kind, 14, 20)
    assert_optimal(*batch, *with_race_checks(*batch, auction))


@pytest.mark.parametrize("program", ["with_memory_checks", "with_race_checks"])
@pytest.mark.parametrize(
    "shape", [(90, 70), (50, 50), (260, 130), (3100, 5)], ids=["block", "square start", "eight warps", "global memory"]
)
def test_each_regime(request, program, shape):
    batch = ragged(np.random.default_rng(2), "uniform", *shape)
    assert_optimal(*batch, *request.getfixturevalue(program)(*batch, False))


def test_bad_problems_get_their_status(with_memory_checks):
    cost = np.random.default_rng(0).random((5, 40, 6), np.float32)
    cost[0, 37, 5], cost[1, :, 2] = np.nan, np.inf
    chosen, status = with_memory_checks(cost, [6, 6, 7, -1, 6], False)
    assert status.tolist() == [1, 2, 3, 3, 0] and (chosen[:4] == -1).all()


@pytest.mark.parametrize(
    ("right", "wrong", "sanitizer", "report"),
    [
        ("      __syncwarp();\n    } else", "    } else", "thread", "data race"),
        ("posted[group] = mine;\n    __syncthreads();", "posted[group] = mine;", "thread", "data race"),
        ("posted->index = value;\n    __syncthreads();", "__syncthreads();", "address", "divergent barrier"),
        ("cheapest(lane, problem.cols,", "cheapest(lane, problem.cols + 1,", "address", "heap-buffer-overflow"),
    ],
)
def test_the_emulator_catches_a_planted_fault(tmp_path, right, wrong, sanitizer, report):
    sources = shutil.copytree(SOURCES, tmp_path / "csrc")
    team = sources / "assignment" / "cuda_team.cuh"
    assert right in team.read_text()
    team.write_text(team.read_text().replace(right, wrong))
    solve = build(tmp_path, sanitizer, sources)
    with pytest.raises(RuntimeError, match=report):
        solve(np.random.default_rng(0).random((2, 80, 70), np.float32), [60, 70], False)

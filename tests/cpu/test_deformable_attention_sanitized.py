"""The C++ deformable attention under AddressSanitizer and UndefinedBehaviorSanitizer, on this CPU's widest vectors."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from deformable_cases import Problem, assert_matches_oracle, output_gradient, problems
from hypothesis import given, settings

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(not shutil.which("g++") or platform.system() != "Linux", reason="needs g++ on Linux")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("sanitized") / "deformable_attention"
    flags = ["-std=c++17", "-O1", "-march=native", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    source = HERE / "sanitized_deformable_attention.cpp"
    subprocess.run(["g++", *flags, f"-I{HERE.parents[1] / 'csrc'}", source, "-o", path], check=True)
    return path


def run_program(program, problem, value, pairs, weights, references=None):
    """Returns the output, then its gradient by each tensor."""
    levels = len(problem.shapes)
    span = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    sizes = [*value.shape, *value.stride(), problem.queries, sum(problem.counts), levels, problem.reference_size]
    sizes.append(problem.sampling == "discrete")
    for shape, count in zip(problem.shapes, problem.counts, strict=True):
        sizes += [*shape, count]
    scales = problem.point_scales("cpu")
    if scales is None:
        scales = torch.tensor([1 / count for count in problem.counts for _ in range(count)])
    grad = output_gradient((problem.batch, problem.queries, problem.heads * problem.head_dim))
    per_level = torch.empty(0) if references is None else references.expand(-1, -1, levels, -1)
    arrays = [
        torch.tensor([*sizes, span]),
        value.as_strided([span], [1]),
        pairs,
        weights,
        per_level,
        0.7 * scales,
        grad,
    ]

    done = subprocess.run([program], input=b"".join(array.numpy().tobytes() for array in arrays), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    shapes = [grad.shape, value.shape, pairs.shape, weights.shape]
    shapes.append(torch.Size([*weights.shape[:3], levels, problem.reference_size]))
    flat = torch.frombuffer(bytearray(done.stdout), dtype=torch.float32).split([shape.numel() for shape in shapes])
    *results, shares = [part.view(shape) for part, shape in zip(flat, shapes, strict=True)]
    return results if references is None else [*results, shares.sum(2).sum_to_size(references.shape)]


@settings(max_examples=40)
@given(problems())
def test_random_problems(program, problem):
    tensors = problem.tensors()
    assert_matches_oracle(problem, tensors, run_program(program, problem, *tensors))


@pytest.mark.parametrize("sampling", ["bilinear", "discrete"])
@pytest.mark.parametrize("reference_size", [0, 2, 4])
@pytest.mark.parametrize("queries", [3, 40], ids=["read in place", "packed"])
def test_wild_locations_stay_in_bounds(program, sampling, reference_size, queries):
    problem = Problem([(6, 9), (1, 1)], [8, 8], queries=queries, reference_size=reference_size, sampling=sampling)
    tensors = problem.tensors()
    wild = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 0, 1, 0.5])
    tensors[1] = wild[torch.randint(len(wild), tensors[1].shape)]
    output, grad_value, *_ = run_program(program, problem, *tensors)
    assert output.isnan().any() and grad_value.isfinite().all()

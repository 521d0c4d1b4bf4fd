import sys

import numpy as np
import pytest
import torch
from assignment_cases import KINDS, assert_optimal, batches, ragged
from helpers import DEVICE
from hypothesis import given, settings

import fastdetr
from fastdetr import _native, ops

algorithms = pytest.mark.parametrize("algorithm", ["hungarian", "auction"])
devices = pytest.mark.parametrize("device", sorted({"cpu", DEVICE.type}))


def solve(cost, counts=None, device=DEVICE, backend="fused", **options):
    counts = None if counts is None else torch.as_tensor(counts).to(device)
    with fastdetr.backend(backend):
        return [part.cpu() for part in ops.linear_assignment(torch.as_tensor(cost).to(device), counts, **options)]


@devices
@algorithms
@settings(max_examples=200)
@given(batches(90))
def test_total_cost_is_scipys(device, algorithm, batch):
    assert_optimal(*batch, *solve(*batch, device, algorithm=algorithm))


@pytest.mark.sanitize
@algorithms
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(70, 70), (150, 9), (40, 131)])
def test_every_kind_in_either_layout_on_every_instruction_set(monkeypatch, shape, kind, algorithm):
    cost, counts = ragged(np.random.default_rng(0), kind, *shape)
    for layout in (torch.from_numpy(cost), torch.from_numpy(cost).mT.contiguous().mT):
        first = solve(layout, counts, algorithm=algorithm)
        assert_optimal(cost, counts, *first)
        for name in _native.cpu_instruction_sets():
            monkeypatch.setattr(
                sys.modules["fastdetr.ops.linear_assignment"], "cpu_instruction_set", lambda name=name: name
            )
            assert torch.equal(solve(layout, counts, algorithm=algorithm)[0], first[0])


@algorithms
def test_4096_square(algorithm):
    cost = torch.rand(1, 4096, 4096)
    assert_optimal(cost, [4096], *solve(cost, algorithm=algorithm))


@pytest.mark.parametrize("backend", ["fused", "reference"])
@algorithms
def test_a_bad_problem_fails_alone(backend, algorithm):
    cost = torch.rand(5, 60, 50)
    cost[0, 41, 3], cost[1, 0, 49], cost[2, :, 7], cost[3, 2:, :3] = torch.nan, -torch.inf, torch.inf, torch.inf
    chosen, status = solve(cost, backend=backend, algorithm=algorithm)
    assert status.tolist() == [1, 1, 2, 2, 0] and (chosen[:4] == -1).all()
    assert_optimal(cost[4:], [50], chosen[4:], status[4:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_no_dtype_is_narrowed(dtype):
    cost = 1 + torch.finfo(dtype).eps * torch.tensor([[1.0, 0], [0, 1]], dtype=dtype)
    assert solve(cost)[0].tolist() == [1, 0]


@pytest.mark.parametrize("batch", [(), (0,), (3,), (2, 3), (2, 1, 3), (2, 2, 1, 3), (70000,)])
def test_any_batch_shape_with_broadcast_counts(batch):
    cost, counts = torch.rand(*batch, 8, 6)[..., ::2, ::2], torch.randint(4, batch[-1:])
    for ours, theirs in zip(solve(cost, counts), solve(cost, counts, backend="reference"), strict=True):
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize(("shape", "expected"), [((2, 0, 3), [[-1] * 3] * 2), ((2, 3, 0), [[], []])])
def test_an_empty_side(shape, expected):
    chosen, status = solve(torch.zeros(shape))
    assert chosen.tolist() == expected and status.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(cost=torch.zeros(1).expand(16385, 16384)), "16384 x 16384"),
        (dict(cost=torch.zeros(1).expand(2**20 + 1, 2)), "no side longer"),
        (dict(cost=torch.zeros(3)), r"\[..., Q, T\]"),
        (dict(cost=torch.zeros(2, 2, dtype=torch.long)), "floating-point"),
        (dict(num_targets=torch.tensor([1, 5])), "within 0..4, got 5"),
        (dict(num_targets=torch.tensor([1, 1, 1])), "broadcast"),
        (dict(algorithm="greedy"), "hungarian, auction"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        ops.linear_assignment(**{"cost": torch.zeros(2, 3, 4), **arguments})

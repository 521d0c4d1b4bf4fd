"""A kernel that is wrong, or does not compile, is caught by `doctor` and on its first use."""

import importlib
import json

import pytest
import torch
import triton
import triton.language as tl
from helpers import assert_all_close, with_gradients

from fastdetr import ops
from fastdetr.cli import main
from fastdetr.ops.machinery import first_use
from fastdetr.ops.machinery.checks import compare_with_reference
from fastdetr.ops.registry import OPS
from fastdetr.runtime import installation
from fastdetr.runtime.log import warn_once

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


@triton.jit
def add_one_to_the_first(Values):
    tl.store(Values, tl.load(Values) + 1)


@triton.jit
def does_not_compile(Values):
    tl.store(Values + tl.arange(0, 3), 0.0)


@pytest.fixture(autouse=True)
def nothing_is_known(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(first_use, "_verdicts", {})
    warn_once.cache_clear()


@pytest.fixture
def plant(monkeypatch):
    """Gives a function that makes bias_relu run another kernel on its result, or on its gradient."""

    def planted(kernel, launch="_forward"):
        launch = getattr(importlib.import_module("fastdetr.ops.bias_relu"), launch)
        right = launch._launcher

        def launcher(*arguments):
            right(*arguments)
            kernel[(1,)](arguments[1] if len(arguments) == 2 else arguments[-2])

        monkeypatch.setattr(launch, "_launcher", launcher)

    return planted


@pytest.fixture
def checks(monkeypatch):
    """The forms of bias_relu that get checked."""
    op, variants = OPS["bias_relu"], []
    check = op.check_kernel
    monkeypatch.setattr(op, "check_kernel", lambda card, variant: variants.append(variant) or check(card, variant))
    return variants


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Gives a function that runs `doctor` on one op, and returns its status and what it found on the first GPU."""

    def run(name):
        for other in set(OPS) - {name}:
            monkeypatch.delitem(OPS, other)
        status = main(["doctor", "--json"])
        findings = json.loads(capsys.readouterr().out)["findings"]
        return status, [finding for finding in findings if finding["device"] == "cuda:0"]

    return run


def assert_bias_relu_is_right():
    inputs = [torch.randn(4, 16, device=GPU), torch.randn(16, device=GPU)]
    assert_all_close(with_gradients(ops.bias_relu, inputs), with_gradients(lambda x, b: (x + b).relu(), inputs))


FAULTS = pytest.mark.parametrize(
    ("kernel", "launch", "cause"),
    [
        (add_one_to_the_first, "_forward", "output 0 is off by"),
        (add_one_to_the_first, "_backward", "the gradient of values is off by"),
        (does_not_compile, "_forward", "power of 2"),
    ],
    ids=["wrong", "wrong gradient", "does not compile"],
)


@FAULTS
def test_the_first_use_logs_a_bad_kernel_and_runs_the_reference(plant, caplog, kernel, launch, cause):
    plant(kernel, launch)
    for _ in range(2):
        assert_bias_relu_is_right()
    assert caplog.text.count("bias_relu runs without its kernel") == 1 and cause in caplog.text


@FAULTS
def test_doctor_fails_on_a_bad_kernel(plant, doctor, kernel, launch, cause):
    plant(kernel, launch)
    status, findings = doctor("bias_relu")
    assert status == 1 and all(cause in finding["failure"] and finding["runs"] == "reference" for finding in findings)


def test_doctor_clears_the_name_of_a_kernel_that_has_been_mended(doctor):
    first_use.remember("bias_relu", "float32", GPU, "it was wrong once")
    status, findings = doctor("bias_relu")
    assert status == 0 and [finding["runs"] for finding in findings] == ["Triton"] * 3


def test_doctor_fails_if_the_solver_does_not_load(doctor, monkeypatch):
    from fastdetr import _native

    def refuse(index):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(_native, "check_cuda_kernel_loads", refuse)
    installation.why_no_solver.cache_clear()
    try:
        status, findings = doctor("linear_assignment")
    finally:
        installation.why_no_solver.cache_clear()
    assert status == 1 and "no kernel image" in findings[0]["failure"]


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_verdict_is_remembered_on_disk_for_these_versions(plant, checks, monkeypatch, is_wrong):
    if is_wrong:
        plant(add_one_to_the_first)
    for _ in range(2):
        first_use._verdicts.clear()  # as in a new process
        assert OPS["bias_relu"].has_kernel(GPU) != is_wrong
    assert checks == ["float32"]
    first_use._verdicts.clear()
    monkeypatch.setattr(first_use, "_software", lambda: ("another torch",))
    assert OPS["bias_relu"].has_kernel(GPU) != is_wrong and checks == ["float32"] * 2


def test_the_check_leaves_the_random_state_alone(checks):
    values, results = torch.randn(4, 16, device=GPU), []
    for _ in range(2):
        torch.manual_seed(1)
        results.append([ops.bias_relu(values, dropout_p=0.5), torch.rand(3, device=GPU), torch.rand(3)])
    assert checks == ["float32"]
    assert_all_close(*results, atol=0, rtol=0)


def test_the_check_never_runs_in_a_capture_and_the_unproven_kernel_does_not_either(plant, checks):
    plant(add_one_to_the_first)
    values, graph = torch.randn(4, 16, device=GPU), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ops.bias_relu(values)
    graph.replay()
    assert checks == [] and torch.equal(result, values.relu())


@pytest.mark.parametrize("name", OPS)
def test_each_kernel_is_right_on_a_gpu_that_is_not_the_current_one_and_in_a_graph(name, second_gpu):
    op = OPS[name]
    compare_with_reference(op.kernel, op.reference, op.small_samples()[0], op.gradients, second_gpu, captured=True)

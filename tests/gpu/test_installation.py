"""Cards and installations that lack something still give right results, and say what they lack."""

import sys

import pytest
import torch
import triton
from helpers import assert_all_close

from fastdetr import _native, ops
from fastdetr.cli import main
from fastdetr.ops.machinery import first_use
from fastdetr.ops.registry import OPS
from fastdetr.runtime import installation
from fastdetr.runtime.devices import pick_device, pick_dtype
from fastdetr.runtime.log import warn_once

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


def old_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (7, 5))


def amd_card(monkeypatch):
    monkeypatch.setattr(installation, "_is_nvidia", lambda device: False)


def no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)


def no_c_compiler(monkeypatch):
    def fail():
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(triton.runtime.driver.active, "get_current_target", fail)


def no_nvcc(monkeypatch):
    monkeypatch.setattr(_native, "has_cuda", False)


def no_extension(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastdetr._native", None)


@pytest.fixture(autouse=True)
def nothing_is_cached(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(first_use, "_verdicts", {})
    cached = [installation.why_no_extension, installation.why_no_solver, installation.why_no_triton, warn_once]
    for function in cached:
        function.cache_clear()
    yield
    for function in cached:
        function.cache_clear()


@pytest.mark.parametrize(
    ("lack", "op", "said", "doctors_status"),
    [
        (old_card, "bias_relu", "compute capability 8.0", 0),
        (amd_card, "bias_relu", "NVIDIA", 0),
        (amd_card, "linear_assignment", "NVIDIA", 0),
        (no_triton, "bias_relu", "Triton is not installed", 1),
        (no_c_compiler, "bias_relu", "Triton cannot start", 1),
        (no_nvcc, "linear_assignment", "without nvcc", 1),
        (no_extension, "linear_assignment", "not built", 1),
    ],
)
def test_an_op_runs_without_its_kernel_and_says_why(monkeypatch, caplog, lack, op, said, doctors_status):
    def results(values):
        return [ops.bias_relu(values) if op == "bias_relu" else ops.linear_assignment(values).query_of_target]

    values = torch.randn(6, 4)
    expected = results(values)
    for function in (installation.why_no_extension, installation.why_no_solver):
        function.cache_clear()
    lack(monkeypatch)
    assert_all_close(results(values.cuda()), expected)
    assert said in caplog.text
    for other in set(OPS) - {op}:
        monkeypatch.delitem(OPS, other)
    assert main(["doctor"]) == doctors_status


def test_running_out_of_memory_is_no_verdict_on_a_kernel(monkeypatch):
    def out_of_memory(device, variant):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        first_use.why_unproven("bias_relu", "float32", GPU, out_of_memory)
    assert OPS["bias_relu"].has_kernel(GPU)


def test_the_first_use_check_may_wait_where_the_user_has_forbidden_it(waits_raise):
    with waits_raise():
        ops.bias_relu(torch.ones(4, 16, device=GPU))
        assert torch.cuda.get_sync_debug_mode() == 2
    assert OPS["bias_relu"].has_kernel(GPU)


def test_the_default_device_and_precision(monkeypatch):
    assert pick_device() == GPU
    with pytest.raises(ValueError, match="PyTorch sees"):
        pick_device("cuda:99")
    assert [pick_dtype("auto", GPU, training) for training in (True, False)] == [torch.bfloat16, torch.float16]
    old_card(monkeypatch)
    assert pick_dtype("auto", GPU, training=True) == torch.float16

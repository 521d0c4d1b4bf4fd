"""What holds for every op, from its table of samples."""

import json
import pkgutil
import sys

import pytest
import torch
from helpers import DEVICE

from fastdetr import ops
from fastdetr.cli import main
from fastdetr.ops.machinery.checks import _in_fp64
from fastdetr.ops.machinery.library import as_tuple
from fastdetr.ops.machinery.samples import Draw
from fastdetr.ops.registry import OPS
from fastdetr.runtime import installation

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", OPS)
def test_every_form_that_a_model_uses_has_a_small_sample(name):
    op = OPS[name]
    assert name in ops.__all__
    assert all(op.small_samples(op.variant_of(sample)) for sample in op.samples())


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.gradients])
def test_the_reference_has_a_second_derivative(name):
    op = OPS[name]
    inputs = _in_fp64(op.small_samples()[0].make(Draw(CPU)))
    fields = [field for field in op.gradients if getattr(inputs, field) is not None]
    directions = [torch.randn_like(getattr(inputs, field)) for field in fields]

    def slope(distance):
        moved = {field: getattr(inputs, field) + distance * way for field, way in zip(fields, directions, strict=True)}
        value = as_tuple(op.reference(inputs._replace(**moved)))[0].square().sum()
        return torch.autograd.grad(value, distance, create_graph=True)[0]

    zero, step = torch.zeros((), dtype=torch.float64, requires_grad=True), 1e-9
    curvature = torch.autograd.grad(slope(zero), zero)[0]
    torch.testing.assert_close(curvature, (slope(zero + step) - slope(zero - step)) / (2 * step), rtol=1e-3, atol=0)


def is_kernel(function):
    """A kernel returns nothing, and unlike a helper that only stores, it finds its own place in the grid."""
    return function.__annotations__["return"] is None and {"program_id", "locate"} & set(function.__code__.co_names)


def doctor(capsys):
    status = main(["doctor", "--json"])
    return status, json.loads(capsys.readouterr().out)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="tests/gpu has the GPU's")
def test_doctor_launches_every_kernel_in_the_interpreter(capsys, monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    import fastdetr.kernels

    launched, run = set(), InterpretedFunction.run
    monkeypatch.setattr(InterpretedFunction, "run", lambda self, *a, **k: launched.add(self.fn) or run(self, *a, **k))
    status, report = doctor(capsys)
    assert status == 0 and report["ok"] and {finding["op"] for finding in report["findings"]} == set(OPS)
    for module in pkgutil.iter_modules(fastdetr.kernels.__path__, "fastdetr.kernels."):
        for value in vars(pkgutil.resolve_name(module.name)).values():
            if isinstance(value, InterpretedFunction) and is_kernel(value.fn):
                assert value.fn in launched, value.fn


@pytest.fixture
def only(monkeypatch):
    def keep(name):
        for other in set(OPS) - {name}:
            monkeypatch.delitem(OPS, other)
        return OPS[name]

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    return keep


def test_doctor_fails_on_a_wrong_gradient(capsys, monkeypatch, only):
    op = only("focal_loss")
    right = op.cpu
    monkeypatch.setattr(op, "cpu", lambda x: right(x._replace(logits=1.1 * x.logits - 0.1 * x.logits.detach())))
    status, report = doctor(capsys)
    assert status == 1 and "the gradient of logits is off by" in report["findings"][0]["failure"]


def test_doctor_fails_without_the_extension(capsys, monkeypatch, only):
    only("linear_assignment")
    monkeypatch.setitem(sys.modules, "fastdetr._native", None)
    installation.why_no_extension.cache_clear()
    try:
        status, report = doctor(capsys)
    finally:
        installation.why_no_extension.cache_clear()
    assert status == 1 and "not built" in report["findings"][0]["failure"]

"""torch.library's own checks of every op, and what the registration is for."""

import pytest
import torch
from helpers import (
    DEVICE,
    as_outputs,
    assert_all_close,
    detr_criterion,
    random_boxes,
    random_targets,
    tiny_model,
    with_gradients,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import fastdetr
from fastdetr import NestedTensor, ops
from fastdetr.ops.machinery import library
from fastdetr.ops.machinery.checks import step_of
from fastdetr.ops.machinery.samples import Draw
from fastdetr.ops.registry import OPS


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def registered_calls(op):
    """What a tracer sees of the op's first small sample that runs here, forward and backward."""
    sample = next(sample for sample in op.small_samples() if sample.precision == torch.float32)
    with pytest.MonkeyPatch.context() as patches, Recorder() as recorder:
        patches.setattr(library, "_is_traced", lambda tensor: True)
        for version in (op.kernel, op.reference, op.cpu if op.cpu_is_native else op.reference):
            device = DEVICE if version is op.kernel else torch.device("cpu")
            step_of(version, sample.make(Draw(device)), op.gradients)()
    return {called.name(): (called, args) for called, args in recorder.calls if called.namespace == "fastdetr"}


@pytest.mark.parametrize("name", OPS)
def test_opcheck(name):
    calls = registered_calls(OPS[name])
    assert f"fastdetr::{name}" in calls and (f"fastdetr::{name}_backward" in calls) == bool(OPS[name].gradients)
    for registered_name, (op, args) in calls.items():
        trains = "_backward" not in registered_name
        args = [
            arg.detach().requires_grad_(trains and arg.requires_grad) if torch.is_tensor(arg) else arg for arg in args
        ]
        torch.library.opcheck(op, tuple(args))


def test_a_tracer_records_the_kernel_though_eager_calls_skip_the_dispatcher():
    values = torch.randn(3, 8, device=DEVICE)
    with fastdetr.backend("fused"):
        traced = make_fx(lambda x: ops.bias_relu(x))(torch.zeros_like(values))
    torch.testing.assert_close(traced(values), values.relu())


def test_attention_with_a_pair_mask_compiles_as_one_graph():
    inputs = [torch.randn(2, 1, length, 16, device=DEVICE) for length in (5, 40, 40)]
    mask = torch.rand(5, 40, device=DEVICE) < 0.4

    def attend(*qkv):
        return ops.attention(*qkv, attn_mask=mask)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    with fastdetr.backend("fused"):
        assert_all_close(with_gradients(compiled, inputs), with_gradients(attend, inputs))


@pytest.mark.parametrize("backend", ["fused", "auto"])
def test_the_criterion_compiles_as_one_graph(backend):
    criterion, targets = detr_criterion(3, 2), random_targets([2, 0, 7], 3)
    inputs = torch.randn(2, 3, 6, 4, device=DEVICE), random_boxes(2, 3, 6)

    def total(logits, boxes):
        return criterion.total(criterion(as_outputs(logits, boxes), targets))

    compiled = torch.compile(total, fullgraph=True, backend="inductor" if backend == "fused" else "aot_eager")
    with fastdetr.backend(backend):
        assert_all_close(with_gradients(compiled, inputs), with_gradients(total, inputs))


@pytest.mark.parametrize("backend", ["fused", "auto"])
def test_the_model_compiles_as_one_graph_for_changing_sizes(backend):
    torch._dynamo.reset()
    model = tiny_model(dec_layers=1, dropout=0.0).to(DEVICE)
    counter = CompileCounterWithBackend("inductor" if DEVICE.type == "cuda" else "eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    # torch 2.11's max pool specialises on its input's parity, which the last two share.
    for height, width in [(70, 66), (98, 75), (77, 103)]:
        images = NestedTensor.from_list([torch.randn(3, height, width), torch.randn(3, 40, 50)]).to(DEVICE)
        with fastdetr.backend(backend):
            actual = compiled(images)["pred_boxes"]
        torch.testing.assert_close(actual, model(images)["pred_boxes"], atol=1e-4, rtol=0)
    assert counter.frame_count == 2  # the first size, then all others

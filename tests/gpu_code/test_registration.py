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
from torch.utils._python_dispatch import TorchDispatchMode

import fastdetr
from fastdetr import NestedTensor, Targets, ops


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def test_opcheck_on_every_op():
    x = torch.randn(2, 2, 20, 16, device=DEVICE, requires_grad=True)
    logits, boxes = torch.randn(2, 2, 6, 4, device=DEVICE, requires_grad=True), random_boxes(2, 2, 6).requires_grad_()
    criterion, hidden = detr_criterion(3, 2), torch.rand(2, 20, device=DEVICE) < 0.3
    with fastdetr.backend("fused"), Recorder() as recorder:
        out = ops.attention(x, x * 2, x + 1, key_padding_mask=hidden, dropout_p=0.1)
        out = ops.add_layer_norm(out, x, x[0, 0, 0], x[0, 0, 1], dropout_p=0.1)
        loss = ops.bias_relu(out, x[0, 0, 2], residual=x, dropout_p=0.1).sum()
        loss += ops.focal_loss(logits, torch.randint(-2, 4, (2, 2, 6), device=DEVICE)).sum()
        ops.match_anchors(
            torch.rand(9, 4, device=DEVICE).cumsum(1), Targets.from_list(random_targets([2], 3)), 0.4, 0.5
        )
        (loss + criterion.total(criterion(as_outputs(logits, boxes), random_targets([2, 0], 3)))).backward()
    ours = {op.name(): (op, args) for op, args in recorder.calls if op.namespace == "fastdetr"}
    assert set(ours) == {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fastdetr::")}
    for name, (op, args) in ours.items():
        trains = not name.endswith("_backward")
        args = [
            arg.detach().requires_grad_(trains and arg.requires_grad) if torch.is_tensor(arg) else arg for arg in args
        ]
        torch.library.opcheck(op, tuple(args))


@pytest.mark.parametrize("as_dicts", [False, True])
def test_a_training_step_never_reads_from_the_device(as_dicts):
    """On the meta device, .item(), .cpu(), nonzero and mask indexing all raise."""
    model, criterion = tiny_model().to("meta"), detr_criterion(3, 2).to("meta")
    targets = random_targets([3, 0], 3, device="meta")
    outputs = model([torch.empty(3, 70, 90, device="meta"), torch.empty(3, 100, 64, device="meta")])
    criterion.total(criterion(outputs, targets if as_dicts else Targets.from_list(targets))).backward()
    assert all(p.grad.shape == p.shape for p in model.parameters() if p.requires_grad)
    assert [len(queries) for queries, _ in criterion.matcher(outputs, targets)] == [3, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_training_step_never_synchronises(dtype):
    model, criterion, targets = tiny_model().cuda(), detr_criterion(3, 2), random_targets([3, 0], 3)
    images = [torch.randn(3, 70, 90).cuda(), torch.randn(3, 100, 64).cuda()]
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            with torch.autocast("cuda", dtype), fastdetr.backend("fused"):
                loss = criterion.total(criterion(model(images), targets))
            loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def criterion_launches(layers, batch):
    leaves = [[torch.empty(batch, 100, n, device="meta", requires_grad=True) for _ in range(layers)] for n in (92, 4)]
    criterion, targets = detr_criterion(91, layers).to("meta"), random_targets(range(1, batch + 1), 91, device="meta")
    criterion.total(criterion(as_outputs(*leaves), targets))
    with Recorder() as recorder:
        torch.autograd.grad(criterion.total(criterion(as_outputs(*leaves), targets)), [*leaves[0], *leaves[1]])
    return [op for op, _ in recorder.calls if not op.is_view]


def test_the_criterion_is_a_handful_of_launches_at_any_size():
    assert len(criterion_launches(2, 2)) == len(criterion_launches(6, 32)) <= 20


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

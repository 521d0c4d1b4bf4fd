"""What the other tests rely on. Most of these hold on a real card too, which checks the simulator against it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import simulated_gpu
import torch
import torch.nn.functional as F
import torchvision
from helpers import assert_all_close, with_gradients
from simulated_gpu.relay import RUN

import fastdetr
from fastdetr import ops

pytestmark = pytest.mark.gpu


def live_batch_norm(x, weight):
    mean, variance = x.new_zeros(3), x.new_ones(3)
    return F.batch_norm(x, mean, variance, weight, training=True) * x + mean[:, None] + variance[:, None]


CASES = {
    "numbers": (lambda x: 2 ** ((x + 2) % 3) / 4 - x.sum().item(), [(4, 5)]),
    "linear": (F.linear, [(4, 5), (6, 5), (6,)]),
    "convolution": (
        lambda *tensors: F.max_pool2d(F.conv2d(*tensors, padding=1), 2),
        [(2, 3, 8, 8), (4, 3, 3, 3), (4,)],
    ),
    "batch norm": (live_batch_norm, [(4, 3, 8), (3,)]),
    "rms norm": (lambda x, weight: F.rms_norm(x, (8,), weight), [(2, 3, 8), (8,)]),
    "grid_sample": (lambda x, grid: F.grid_sample(x, grid, align_corners=False), [(2, 3, 8, 8), (2, 4, 4, 2)]),
    "topk": (lambda x: x.topk(3).values, [(4, 50)]),
    "mask": (lambda x: x.index_put((x > 0,), x[x > 0] * 2) + len((x > 1).nonzero()), [(4, 50)]),
    "unique": (lambda x: x.sum() * torch.cat(x.long().unique(return_counts=True)), [(4, 50)]),
    "attention": (F.scaled_dot_product_attention, [(2, 2, 9, 16), (2, 2, 7, 16), (2, 2, 7, 16), (2, 1, 9, 7)]),
    "nms": (lambda boxes: boxes[torchvision.ops.nms(boxes.abs().cumsum(1), boxes[:, 0], 0.1)], [(30, 4)]),
}


def captured(function, pool=None):
    """The graph, and the function's result."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        return graph, function()


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_the_cpus_in_any_thread(case):
    function, shapes = CASES[case]
    inputs = [torch.randn(shape) for shape in shapes]
    with ThreadPoolExecutor(1) as thread:
        actual = thread.submit(with_gradients, function, [tensor.cuda() for tensor in inputs]).result()
    assert_all_close(actual, with_gradients(function, inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attentions_backward_pass_drops_what_its_forward_pass_dropped(dtype):
    q = torch.randn(1, 1, 16, 16, device="cuda", dtype=dtype)
    identity = torch.eye(16, device="cuda", dtype=dtype)[None, None]
    weights, grad = with_gradients(
        lambda v: F.scaled_dot_product_attention(q, q, v, dropout_p=0.5), [identity], identity
    )
    assert 60 < (weights == 0).sum() < 200
    torch.testing.assert_close(grad, weights.mT)


def test_replays_draw_what_eager_calls_draw():
    ones = torch.ones(3000, device="cuda")

    def draw():
        return torch.stack([torch.rand_like(ones), F.dropout(ones), torch.randint_like(ones, 1000)])

    torch.manual_seed(1)
    expected = [draw(), draw()]
    graph, drawn = captured(draw)
    torch.manual_seed(1)
    for eager in expected:
        graph.replay()
        assert torch.equal(drawn, eager)
    assert (expected[0] != expected[1]).any(1).all()


def test_graphs_that_share_a_pool_overwrite_each_other():
    x = torch.ones(100, device="cuda")
    first, _ = captured(lambda: (x + 1).sum())
    second, tripled = captured(lambda: x * 3, first.pool())
    second.replay()
    assert tripled[0] == 3
    first.replay()
    assert tripled[0] == 2


@pytest.mark.simulated
def test_a_graph_that_uses_freed_memory_fails():
    tensors = [torch.ones(30 << 20, device="cuda", dtype=torch.uint8)]
    graph, _ = captured(lambda: tensors[0][:4] + 1)
    tensors.clear()
    torch.cuda.empty_cache()
    with pytest.raises(RuntimeError, match="illegal memory access"):
        graph.replay()


@pytest.mark.simulated
def test_counts():
    x = torch.ones(1000, device="cuda")
    graph, _ = captured(lambda: x.sin().cos())
    with simulated_gpu.count() as counts:
        (x + x.view(1000)).sum().item()
        graph.replay()
        torch.empty(500 << 20, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    assert (counts.waits, counts.replays, counts.replayed_launches) == (1, 1, 2)
    assert counts.launches + 2 == counts.launches_by_name.total()
    assert (counts.launches_by_name["add"], counts.launches_by_name["cos"]) == (1, 1)
    assert (counts.bytes_by_name["add"], counts.bytes_by_name["cos"]) == (12000, 8000)
    assert counts.peak_reserved >= 500 << 20


@pytest.mark.simulated
def test_the_reference_stands_in_for_the_interpreter_with_the_same_launches():
    inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in [(70, 80), (70, 80)]]
    results, launches = [], []
    for elements in (0, 10**6):
        with simulated_gpu.interpreting(elements), fastdetr.backend("fused"), simulated_gpu.count() as counts:
            torch.manual_seed(0)
            results.append(with_gradients(lambda x, y: ops.bias_relu(x, residual=y, dropout_p=0.2), inputs))
        launches.append(counts.launches_by_name)
    assert_all_close(*results)
    assert launches[0] == launches[1] and launches[0]["bias_relu_forward"] == 1


@pytest.mark.simulated
def test_without_values_small_tensors_still_have_them_and_large_ones_take_no_memory():
    code = """if True:
        import resource, torch
        large = torch.ones(20 << 30, dtype=torch.uint8, device="cuda")
        assert large.max().item() == 0 and torch.arange(4, device="cuda").sum().item() == 6
        assert torch.cuda.memory_reserved() > 20 << 30 and resource.getrusage(0).ru_maxrss < 8 << 20
    """
    subprocess.run([*RUN, "-c", code], env=os.environ | {"SIMULATED_GPU_VALUES": "0"}, check=True)


def test_a_subprocess_has_values():
    code = "import torch; print(torch.arange(5, device='cuda').sum().item())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "10\n"

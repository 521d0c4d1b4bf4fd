import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, KERNEL_DTYPES, assert_all_close, with_gradients

import fastdetr
from fastdetr import ops

pytestmark = [pytest.mark.usefixtures("unwritten_is_nan"), pytest.mark.sanitize]
SHAPES = [(3, 7, 256), (70, 2, 40), (1, 1, 1000), (0, 5, 32)]


def dropout_factor(shape, p):
    torch.manual_seed(9)
    return ops.bias_relu(torch.ones(shape, device=DEVICE), dropout_p=p)


@pytest.mark.parametrize("backend", ["fused", "reference"])
@pytest.mark.parametrize("p", [0, 0.25])
@pytest.mark.parametrize("shape", SHAPES)
def test_add_layer_norm(shape, p, backend):
    inputs = [torch.randn(size, device=DEVICE) for size in (shape, shape, shape[-1:], shape[-1:])]
    factor = dropout_factor(shape, p)
    torch.manual_seed(9)
    with fastdetr.backend(backend):
        actual = with_gradients(lambda *inputs: ops.add_layer_norm(*inputs, dropout_p=p), inputs)
    expected = with_gradients(lambda x, r, w, b: F.layer_norm(r + x * factor, shape[-1:], w, b), inputs)
    assert_all_close(actual, expected, atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES[1:])
def test_add_layer_norm_keeps_the_residual_stream_in_fp32(dtype):
    inputs = [torch.randn(5, 64, device=DEVICE).to(dtype), *(torch.randn(s, device=DEVICE) for s in ((5, 64), 64, 64))]
    with fastdetr.backend("fused"):
        actual = with_gradients(ops.add_layer_norm, inputs)
    for ours, theirs in zip(
        actual, with_gradients(lambda x, r, w, b: F.layer_norm(r + x, (64,), w, b), inputs), strict=True
    ):
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("backend", ["fused", "reference"])
@pytest.mark.parametrize("p", [0, 0.25])
@pytest.mark.parametrize("shape", SHAPES)
def test_bias_relu(shape, p, backend):
    inputs = [torch.randn(size, device=DEVICE) for size in (shape, shape[-1:], shape)]
    kept, factor = torch.rand(shape[:-1], device=DEVICE) < 0.7, dropout_factor(shape, p)
    torch.manual_seed(9)
    with fastdetr.backend(backend):
        actual = with_gradients(lambda x, b, r: ops.bias_relu(x, b, residual=r, kept_rows=kept, dropout_p=p), inputs)
    assert_all_close(
        actual,
        with_gradients(lambda x, b, r: (x + b + r).relu() * kept[..., None] * factor, inputs),
        atol=1e-5,
        rtol=1e-5,
    )


def test_bias_relu_drops_its_share_and_passes_nan_on():
    with fastdetr.backend("fused"):
        factor = dropout_factor((200, 128), 0.25)
        assert ops.bias_relu(torch.full((1, 4), torch.nan, device=DEVICE)).isnan().all()
    assert factor.unique().tolist() == pytest.approx([0, 4 / 3])
    assert factor.mean().item() == pytest.approx(1, abs=0.015)

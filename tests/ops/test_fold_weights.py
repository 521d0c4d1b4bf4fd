import pytest
import torch
from helpers import DEVICE

import fastdetr
from fastdetr import ops
from fastdetr.kernels import fold_weights as kernel

pytestmark = pytest.mark.usefixtures("unwritten_is_nan")
SHAPES = [(9, 3, 7, 7), (4, 130, 1, 1), (1, 1, 1, 1), (8, 5, 3, 2), (2, 4, 3, 3)]


@pytest.mark.parametrize("backend", ["fused", "reference"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_results_and_gradients_are_those_of_each_product(backend, layout, monkeypatch):
    monkeypatch.setattr(kernel, "_MOST_WEIGHTS", 3)
    weights = [torch.randn(shape, device=DEVICE).contiguous(memory_format=layout) for shape in SHAPES]
    scales = [torch.randn(shape[0], 1, 1, 1, device=DEVICE) for shape in SHAPES]
    frozen, unused, *trained = weights
    for weight in (unused, *trained):
        weight.requires_grad_()
    with fastdetr.backend(backend):
        folded = ops.fold_weights(weights, scales, torch.float16)
        grads = [torch.randn(shape, device=DEVICE).half().contiguous(memory_format=layout) for shape in SHAPES[2:]]
        torch.autograd.backward(folded[2:], grads)

    for result, weight, scale in zip(folded, weights, scales, strict=True):
        assert torch.equal(result, (weight * scale).half()) and result.is_contiguous(memory_format=torch.channels_last)
    for weight, grad, scale in zip(trained, grads, scales[2:], strict=True):
        assert torch.equal(weight.grad, grad.float() * scale)
    assert not folded[0].requires_grad and frozen.grad is None and unused.grad is None


@pytest.mark.parametrize(
    ("scales", "message"),
    [([], "a scale for each"), ([torch.ones(3)], "N scales each"), ([torch.ones(2, requires_grad=True)], "detach")],
)
def test_bad_input_is_named(scales, message):
    with pytest.raises(ValueError, match=message):
        ops.fold_weights([torch.ones(2, 1, 1, 1)], scales, torch.float32)

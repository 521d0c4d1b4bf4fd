import importlib
import sys

import pytest
import torch
from deformable_cases import Problem, assert_matches_oracle, output_gradient
from helpers import DEVICE

import fastdetr


@pytest.fixture
def extension(monkeypatch):
    for name in ("MultiScaleDeformableAttention", "groundingdino._C"):
        monkeypatch.setitem(sys.modules, name, None)  # so that the entry is removed afterwards
    fastdetr.provide_deformable_attention()
    return importlib.import_module("MultiScaleDeformableAttention")


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("auto", torch.float32), ("auto", torch.bfloat16), ("auto", torch.float64), ("fused", torch.float16)],
)
def test_the_two_functions_give_the_op_and_its_gradients(extension, backend, dtype):
    problem = Problem([(4, 7), (3, 2)], [2, 2], queries=5)
    value, locations, weights = tensors = problem.tensors(dtype, DEVICE)
    shapes, starts = torch.tensor(problem.shapes).to(DEVICE), torch.tensor([0, 28]).to(DEVICE)
    given = value, shapes, starts, locations.unflatten(3, (2, 2)), weights.unflatten(3, (2, 2))
    with fastdetr.backend(backend), torch.no_grad():
        output = extension.ms_deform_attn_forward(*given, 64)
        gradients = extension.ms_deform_attn_backward(*given, output_gradient(output.shape).to(output), 64)
    assert [gradient.shape for gradient in gradients] == [value.shape, given[3].shape, given[4].shape]
    assert_matches_oracle(problem, tensors, [output, gradients[0], *(part.flatten(3, 4) for part in gradients[1:])])
    with pytest.raises(ValueError, match="grad_output must have shape"):
        extension.ms_deform_attn_backward(*given, output[:, :2], 64)

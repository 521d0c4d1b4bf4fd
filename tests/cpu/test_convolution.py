import copy
import pickle
from itertools import chain

import pytest
import torch
import torch.nn.functional as F
from helpers import tiny_model
from hypothesis import given, settings
from hypothesis import strategies as st

import fastdetr
from fastdetr import _native
from fastdetr.cpu import convolution, winograd

VECTOR_SETS = [name for name in _native.cpu_instruction_sets() if name != "portable"]
sides, panels = st.integers(1, 40), st.integers(1, 3)


@pytest.mark.usefixtures("unwritten_is_nan")
@pytest.mark.parametrize("instruction_set", VECTOR_SETS)
@settings(max_examples=25)
@given(st.integers(1, 2), sides, sides, panels, panels, st.integers(1, 5))
def test_winograd_matches_a_direct_convolution(instruction_set, batch, height, width, inputs, outputs, threads):
    x, bias = torch.randn(batch, 64 * inputs, height, width), torch.randn(64 * outputs)
    weight = torch.randn(64 * outputs, 64 * inputs, 3, 3) / (24 * inputs**0.5)
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(winograd, "cpu_instruction_set", lambda: instruction_set)
        patches.setattr(torch, "get_num_threads", lambda: threads)
        actual = winograd.convolve(x, winograd.mixed_filters(weight), bias)
    expected = F.conv2d(x.double(), weight.double(), bias.double(), padding=1).relu()
    torch.testing.assert_close(actual.double(), expected, atol=5e-5, rtol=0)


def test_a_block_is_lent_again_only_when_its_last_view_is_gone():
    workspace = convolution.Workspace()
    view = workspace.zeros(4, 8).fill_(1).detach()[0]
    address, other = view.data_ptr(), workspace.zeros(4, 8)
    assert other.data_ptr() != address and view.all()
    del view
    again = workspace.zeros(3, 8)
    assert again.data_ptr() == address and not again.any()


@pytest.mark.parametrize("backbone", ["resnet18", "resnet50"])
def test_fixed_weights_give_the_plain_features_call_after_call_and_in_copies(backbone, monkeypatch):
    monkeypatch.setattr(convolution, "_BYTES_WORTH_KEEPING", 0)
    plain = tiny_model(backbone=backbone).eval()
    fixed = fastdetr.Predictor(plain, device="cpu").model.backbone_body()
    images = [torch.randn(2, 3, *size) for size in ((130, 150), (70, 90), (170, 140))]
    with torch.no_grad():
        actual = [fixed(image) for image in images]
        actual += [other(images[0]) for other in (copy.deepcopy(fixed), pickle.loads(pickle.dumps(fixed)))]
        with fastdetr.backend("reference"):
            expected = [plain.backbone_body()(images[index]) for index in (0, 1, 2, 0, 0)]
    for ours, theirs in zip(chain(*actual), chain(*expected), strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-5 * float(theirs.max()), rtol=0)

"""The C++ loss of negatives, in each build that this CPU can run, against the formulas in fp64."""

import pytest
import torch
from helpers import with_gradients

from fastdetr import _native
from fastdetr.cpu import class_loss
from fastdetr.reference.class_loss import CLASS_LOSSES, SOFTMAX_LOSSES, ClassLoss
from fastdetr.reference.set_loss import row_losses


@pytest.mark.parametrize("shape", [(0, 5), (1, 1), (700, 3), (401, 91)])
@pytest.mark.parametrize("name", [name for name in CLASS_LOSSES if name not in SOFTMAX_LOSSES])
@pytest.mark.parametrize("instruction_set", _native.cpu_instruction_sets())
def test_losses_and_slopes_have_fp32s_relative_precision(instruction_set, name, shape, monkeypatch):
    monkeypatch.setattr(class_loss, "cpu_instruction_set", lambda: instruction_set)
    logits = (6 * torch.randn(shape)).clamp(-12, 12)
    logits[:1, :1] = 200
    labels = torch.full(shape[:1], -1)
    kind = ClassLoss.named(name, gamma=1.7)
    actual = with_gradients(lambda x: class_loss.sigmoid_loss(x, labels, 1.0, kind), [logits])
    expected = with_gradients(lambda x: row_losses(x, labels, 1.0, None, kind), [logits.double()])
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0, check_dtype=False)

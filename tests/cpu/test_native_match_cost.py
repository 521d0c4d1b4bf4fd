"""The C++ matching cost, in each build that this CPU can run, against the reference in fp64."""

import pytest
import torch

from fastdetr import _native
from fastdetr.cpu import match_cost as cpu
from fastdetr.ops.machinery.samples import Draw
from fastdetr.ops.match_cost import OP


@pytest.mark.parametrize("sample", OP.small_samples(), ids=lambda sample: sample.name)
@pytest.mark.parametrize("instruction_set", _native.cpu_instruction_sets())
def test_it_is_the_reference_also_for_inputs_that_nothing_has_checked(instruction_set, sample, monkeypatch):
    monkeypatch.setattr(cpu, "cpu_instruction_set", lambda: instruction_set)
    inputs = sample.make(Draw(torch.device("cpu")))
    inputs.counts[:] = torch.tensor([-3, 5, 10**6])
    inputs.labels[1, :2] = torch.tensor([-1, 10**9])
    inputs.logits[0, 2, 0] *= 30
    inputs.logits[0, 2, 1] = torch.nan
    inputs.coords[0, 2, 2, 0] = torch.nan
    inputs.coords[0, 2, 3, 2] = -0.1
    expected = OP.reference(inputs._replace(logits=inputs.logits.double(), coords=inputs.coords.double()))
    torch.testing.assert_close(OP.cpu(inputs), expected.float(), atol=2e-5, rtol=1e-5, equal_nan=True)

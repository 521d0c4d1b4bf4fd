"""On the benchmarks' plain DETR, which has the original repository's modules and names."""

import copy

import pytest
import torch
from helpers import DEVICE, detr_criterion, random_targets, tiny_model
from torch import nn

import fastdetr
from fastdetr.bench import plain_loss
from fastdetr.bench.plain_detr import PlainDETR


class TheirNestedTensor:
    def __init__(self, tensors, mask):
        self.tensors, self.mask = tensors, mask

    def decompose(self):
        return self.tensors, self.mask


def test_model_and_criterion_give_the_same_losses_and_gradients():
    ours = tiny_model(dropout=0.0, isolate_padding=False).to(DEVICE)
    plain = nn.ModuleList([PlainDETR.like(ours), plain_loss.plain_criterion(detr_criterion(3, 2))])
    patched = fastdetr.patch(copy.deepcopy(plain))
    assert not any(line.startswith("left") for line in patched.patch_report)
    assert all(f"({part})" in "".join(patched.patch_report) for part in ("attention", "backbone", "loss"))
    images, targets = (
        fastdetr.NestedTensor.from_list([torch.randn(3, 70, 90), torch.randn(3, 99, 40)]).to(DEVICE),
        random_targets([3, 0], 3),
    )
    results = []
    for model, criterion in (plain, patched, (ours, detr_criterion(3, 2))):
        losses = criterion(model(TheirNestedTensor(*images.decompose())), targets)
        plain_loss.weighted_sum(losses, criterion.weight_dict).backward()
        results.append((losses, {name: p.grad for name, p in model.named_parameters() if p.requires_grad}))
    torch.testing.assert_close(results[1:], results[:1] * 2, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (nn.MultiheadAttention(8, 2, bias=False), "no bias"),
        (nn.MultiheadAttention(8, 2, kdim=4), "separate key sizes"),
    ],
)
def test_the_report_says_why_a_module_is_left(module, reason):
    (line,) = fastdetr.patch(module).patch_report
    assert line.startswith("left 1") and reason in line


def test_a_model_with_no_known_part_is_refused():
    with pytest.raises(ValueError, match="nothing that fastdetr can replace"):
        fastdetr.patch(nn.ReLU())


def test_only_and_skip_choose_the_parts():
    def replaced_parts(**choice):
        model = nn.ModuleList([PlainDETR.like(tiny_model()), plain_loss.plain_criterion(detr_criterion(3, 2))])
        report = fastdetr.patch(model, **choice).patch_report
        return {line.split("(")[1].split(")")[0] for line in report if line.startswith("replaced")}

    assert replaced_parts(only="loss") == {"loss"}
    assert replaced_parts(skip=["loss", "attention", "linear"]) == {"backbone"}
    with pytest.raises(ValueError, match="no part 'losses'"):
        replaced_parts(only="losses")

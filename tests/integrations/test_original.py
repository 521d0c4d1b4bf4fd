"""On the benchmarks' plain DETR, which has the original repository's modules and names."""

import copy

import pytest
import torch
import torchvision
from helpers import DEVICE, detr_criterion, random_targets, tiny_model
from torch import nn

import fastdetr
from fastdetr.bench import plain_loss
from fastdetr.bench.plain_detr import PlainDETR


class FrozenBatchNorm2d(nn.Module):
    epsilon = 1e-5

    def __init__(self, channels):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.rand(channels) + 0.5)

    def forward(self, x):
        return nn.functional.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.epsilon
        )


class TheirNestedTensor:
    def __init__(self, tensors, mask):
        self.tensors, self.mask = tensors, mask

    def decompose(self):
        return self.tensors, self.mask


def test_model_and_criterion_give_the_same_losses_and_gradients():
    ours = tiny_model(dropout=0.0, isolate_padding=False).to(DEVICE)
    plain = nn.ModuleList([PlainDETR.like(ours), plain_loss.plain_criterion(detr_criterion(3, 2))])
    patched = fastdetr.patch(copy.deepcopy(plain))
    assert sum(line.startswith("replaced") for line in patched.patch_report) == 5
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
        (type("FrozenBatchNorm2d", (FrozenBatchNorm2d,), {"epsilon": 1e-3})(4), "computes something else"),
        (torchvision.models.resnet.BasicBlock(4, 4), "not frozen"),
        (nn.MultiheadAttention(8, 2, kdim=4), "separate key sizes"),
    ],
)
def test_the_report_says_why_a_module_is_left(module, reason):
    (line,) = fastdetr.patch(module).patch_report
    assert line.startswith("left 1") and reason in line


def test_a_model_with_no_known_part_is_refused():
    with pytest.raises(ValueError, match="nothing that fastdetr can replace"):
        fastdetr.patch(nn.Linear(2, 2))


def test_only_and_skip_choose_the_parts():
    def replaced_parts(**choice):
        model = nn.ModuleList([PlainDETR.like(tiny_model()), plain_loss.plain_criterion(detr_criterion(3, 2))])
        report = fastdetr.patch(model, **choice).patch_report
        return {line.split("(")[1].split(")")[0] for line in report if line.startswith("replaced")}

    assert replaced_parts(only="loss") == {"loss"}
    assert replaced_parts(skip=["loss", "attention"]) == {"backbone"}
    with pytest.raises(ValueError, match="no part 'losses'"):
        replaced_parts(only="losses")


def test_a_changed_block_is_left_and_a_plain_one_folded():
    class Scaled(torchvision.models.resnet.BasicBlock):
        def forward(self, x):
            return super().forward(x) * 0.5

    blocks = nn.Sequential(
        Scaled(4, 4, norm_layer=FrozenBatchNorm2d),
        torchvision.models.resnet.BasicBlock(4, 4, norm_layer=FrozenBatchNorm2d),
    )
    x = torch.randn(2, 4, 5, 5)
    expected, state = blocks(x), torch.get_rng_state()
    report = "\n".join(fastdetr.patch(blocks).patch_report)
    assert "left 1 Scaled" in report and "replaced 1 BasicBlock" in report and torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(blocks(x).view(2, -1), expected.view(2, -1))

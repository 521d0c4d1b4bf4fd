"""On the benchmarks' plain DETR, which has the original repository's modules and names."""

import copy

import pytest
import torch
import torchvision
from helpers import DEVICE, as_outputs, detr_criterion, random_boxes, random_targets, tiny_model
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


class FocalMatcher(plain_loss.HungarianMatcher):
    def class_cost(self, logits):
        p = logits.sigmoid()
        return 0.75 * p**2 * (1 - p + 1e-8).log() - 0.25 * (1 - p) ** 2 * (p + 1e-8).log()


class LogMatcher(plain_loss.HungarianMatcher):
    def class_cost(self, logits):
        return -logits.log_softmax(-1)


class MaskAwareMatcher(plain_loss.HungarianMatcher):
    def forward(self, outputs, targets):
        return super().forward(outputs, targets)[:: -1 if "pred_masks" in outputs else 1]


class SmoothedCriterion(plain_loss.SetCriterion):
    def loss_boxes(self, *arguments):
        return {name: 1.01 * value for name, value in super().loss_boxes(*arguments).items()}


def test_a_forks_focal_cost_is_recognised():
    assert "focal cost" in fastdetr.patch(FocalMatcher()).patch_report[0]


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (LogMatcher(), "computes something else"),
        (MaskAwareMatcher(), "also looks at 'pred_masks'"),
        (type("FrozenBatchNorm2d", (FrozenBatchNorm2d,), {"epsilon": 1e-3})(4), "computes something else"),
        (torchvision.models.resnet.BasicBlock(4, 4), "not frozen"),
        (nn.MultiheadAttention(8, 2, kdim=4), "separate key sizes"),
        (nn.Linear(2, 2), "nothing that fastdetr can replace"),
    ],
)
def test_a_changed_formula_is_left_alone(module, reason):
    with pytest.raises(ValueError, match=reason):
        fastdetr.patch(module)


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


def test_a_changed_criterion_keeps_its_loss_on_our_matcher():
    criterion = detr_criterion(3, 2, SmoothedCriterion, plain_loss.HungarianMatcher())
    outputs, targets = as_outputs(torch.randn(2, 1, 9, 4, device=DEVICE), random_boxes(2, 1, 9)), random_targets([4], 3)
    expected = criterion(outputs, targets)
    assert [line.split(":")[0] for line in fastdetr.patch(criterion).patch_report] == [
        "replaced 1 HungarianMatcher",
        "left 1 SmoothedCriterion",
    ]
    torch.testing.assert_close(criterion(outputs, targets), expected)


def test_later_edits_to_a_patched_criterion_are_honoured():
    pair = [plain_loss.plain_criterion(detr_criterion(3, 2)) for _ in range(2)]
    fastdetr.patch(pair[1])
    outputs, targets = as_outputs(torch.randn(2, 1, 9, 4, device=DEVICE), random_boxes(2, 1, 9)), random_targets([4], 3)
    for edit in (
        lambda c: c.empty_weight[0].fill_(3),
        lambda c: setattr(c.matcher, "cost_class", 50),
        lambda c: setattr(c, "loss_boxes", lambda *_: {}),
    ):
        for criterion in pair:
            edit(criterion)
        torch.testing.assert_close(*(criterion(outputs, targets) for criterion in pair))

"""The rfdetr package's own criterion, patched and not."""

import copy

import pytest
import torch
from helpers import DEVICE, as_outputs, random_boxes, random_targets, with_gradients

import fastdetr


@pytest.mark.parametrize("counts", [(3, 0, 14), (0, 0, 0)])
@pytest.mark.parametrize("settings", [{"ia_bce_loss": True}, {"sum_group_losses": True}], ids=["iou_bce", "focal"])
def test_losses_and_gradients_stay(settings, counts, fallbacks):
    theirs = pytest.importorskip("rfdetr.models.criterion")
    matcher = theirs.HungarianMatcher(2, 5, 2, focal_alpha=0.3)
    criterion = theirs.SetCriterion(5, matcher, {}, 0.25, ["labels", "boxes", "cardinality"], group_detr=2, **settings)
    patched = fastdetr.patch(copy.deepcopy(criterion))
    assert "fused loss" in patched.patch_report[0]
    logits = torch.randn(3, 3, 24, 5, device=DEVICE, requires_grad=True)
    boxes = random_boxes(3, 3, 24).requires_grad_()
    targets = random_targets(counts, 5)

    def step(criterion):
        encoder = {"pred_logits": logits[0], "pred_boxes": boxes[0]}
        losses = criterion(as_outputs(logits[1:], boxes[1:]) | {"enc_outputs": encoder}, targets)
        total = sum(value for name, value in losses.items() if name.startswith("loss_"))
        return losses, torch.autograd.grad(total, [logits, boxes])

    torch.testing.assert_close(step(patched), step(criterion), atol=1e-5, rtol=1e-4)
    assert not fallbacks


@pytest.mark.parametrize("export", [False, True])
def test_deformable_attention_stays(export, fallbacks):
    host = pytest.importorskip("rfdetr.models.ops.modules.ms_deform_attn")
    module = host.MSDeformAttn(32, 2, 2, 3).to(DEVICE)
    module._export = export
    for parameter in module.parameters():  # as initialised, samples lie on pixel centres, where the gradient jumps
        parameter.data += 0.2 * torch.randn_like(parameter)
    patched = fastdetr.patch(copy.deepcopy(module))
    assert "fused deformable attention" in "\n".join(patched.patch_report)
    shapes = [(6, 9), (3, 5)]
    levels = torch.tensor(shapes, device=DEVICE), torch.tensor([0, 54], device=DEVICE)
    padding = torch.rand(2, 69, device=DEVICE) < 0.2
    leaves = torch.randn(2, 7, 32, device=DEVICE), random_boxes(2, 7, 1), torch.randn(2, 69, 32, device=DEVICE)

    def step(attention):
        return with_gradients(lambda *inputs: attention(*inputs, *levels, padding, shapes), leaves)

    torch.testing.assert_close(step(patched), step(module), atol=2e-4, rtol=1e-4)
    assert bool(fallbacks) == export  # for export it keeps its own code

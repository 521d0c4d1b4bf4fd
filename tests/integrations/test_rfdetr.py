"""The rfdetr package's own criterion, patched and not."""

import copy

import pytest
import torch
from helpers import DEVICE, as_outputs, random_boxes, random_targets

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

import copy

import pytest
import torch
from helpers import DEVICE
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

import fastdetr
from fastdetr.structures.batch import Batch
from fastdetr.structures.boxes import corners


def theirs(name):
    options = {} if name == "faster_rcnn" else dict(returned_layers=[2, 3, 4], extra_blocks=LastLevelP6P7(256, 256))
    kind = detection.FasterRCNN if name == "faster_rcnn" else detection.RetinaNet
    model = kind(resnet_fpn_backbone(backbone_name="resnet18", weights=None, **options), 4, min_size=64, max_size=96)
    if name == "retinanet":  # or nothing would be detected
        model.head.classification_head.cls_logits.bias.data.fill_(-2)
    return model.to(DEVICE)


def seeded(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments)


@pytest.mark.parametrize("counts", [(2, 0), (0, 0)])
@pytest.mark.parametrize("name", ["faster_rcnn", "retinanet"])
def test_losses_and_detections_are_torchvisions(tmp_path, name, counts):
    model = theirs(name)
    torch.save(model.state_dict(), tmp_path / "model.pth")
    ours, patched = (
        fastdetr.from_pretrained(tmp_path / "model.pth", image_size=64).to(DEVICE).train(),
        fastdetr.patch(copy.deepcopy(model)),
    )
    assert list(ours.state_dict()) == list(model.state_dict()) and "anchor assignment" in "".join(patched.patch_report)

    pixels, boxes = (
        torch.randint(256, (2, 3, 64, 96), dtype=torch.uint8),
        torch.tensor([[0.25, 0.5, 0.25, 0.5], [0.625, 0.5, 0.5, 0.75]]),
    )
    relative = fastdetr.Targets.from_list([{"labels": torch.tensor([0, 2])[:n], "boxes": boxes[:n]} for n in counts])
    batch = Batch(pixels, torch.tensor([[64, 96]] * 2), relative, [(64, 96)] * 2, [(64, 96)] * 2, list(counts)).to(
        DEVICE
    )
    scale = torch.tensor([96, 64] * 2, device=DEVICE)
    targets = [
        {"labels": own["labels"] + 1, "boxes": torch.cat(corners(own["boxes"].T)).T * scale}
        for own in batch.target_dicts()
    ]
    images = list(batch.pixels / 255)

    expected = seeded(model, images, targets)
    seeded(torch.rand, 2)  # torchvision draws each image's size first
    through_the_trainer = ours.losses(batch, None, None)
    del through_the_trainer["loss"]
    torch.testing.assert_close(
        [seeded(ours, images, targets), seeded(patched, images, targets), through_the_trainer],
        [expected] * 3,
        rtol=1e-4,
        atol=1e-6,
    )

    with torch.no_grad():
        expected = model.eval()(images)
        torch.testing.assert_close(ours.eval()(images), expected, atol=0, rtol=0)
        decoded = ours.decode(ours.infer(batch), batch, 0)[0]
    real = expected[0]["labels"] > 0
    assert real.any()
    torch.testing.assert_close(decoded["scores"][:10], expected[0]["scores"][real][:10], atol=1e-4, rtol=0)


EDITS = {
    "a head's loss": lambda model, patch: patch.setattr(
        model.head.regression_head, "compute_loss", lambda *_: torch.tensor(7.0, device=DEVICE)
    ),
    "the focal loss": lambda model, patch: patch.setattr(
        detection.retinanet, "sigmoid_focal_loss", lambda logits, *_, **__: logits.abs().mean()
    ),
    "the matcher": lambda model, patch: patch.setattr(
        type(model.proposal_matcher), "__call__", lambda _, ious: ious.argmax(0)
    ),
}


@pytest.mark.parametrize("before_patching", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_retinanet_loss_is_kept(edit, before_patching, monkeypatch):
    host = detection.RetinaNet(type("Backbone", (torch.nn.Identity,), {"out_channels": 4})(), 3).to(DEVICE)
    patched = copy.deepcopy(host)
    corner = 20 * torch.rand(30, 2, device=DEVICE)
    anchors = [torch.cat([corner, corner + 20], 1)]
    targets = [{"boxes": anchors[0][:2] + 2, "labels": torch.tensor([0, 2], device=DEVICE)}]
    outputs = {"cls_logits": torch.randn(1, 30, 3).to(DEVICE), "bbox_regression": torch.randn(1, 30, 4).to(DEVICE)}
    if not before_patching:
        assert "fused focal loss" in "".join(fastdetr.patch(patched).patch_report)
    for model in (host, patched):
        EDITS[edit](model, monkeypatch)
    if before_patching:
        assert "left 1 RetinaNet (loss)" in "".join(fastdetr.patch(patched).patch_report)
    torch.testing.assert_close(*[model.compute_loss(targets, outputs, anchors) for model in (patched, host)])

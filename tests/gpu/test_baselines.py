import pytest
import torch
from helpers import random_targets

from fastdetr import models
from fastdetr.config import ModelConfig
from fastdetr.data.batching import collate

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("reference_values")]


def build(architecture):
    return models.build(ModelConfig(architecture=architecture, backbone="resnet18", num_classes=3)).cuda()


def wide_batch():
    """Beyond 256 pixels, bf16 cannot hold every whole number."""
    image = torch.randint(256, (3, 32, 320), dtype=torch.uint8)
    batch = collate([image], random_targets([2], 3, "cpu"), [(32, 320)], [0], grid=None)
    batch.extras["proposals"] = [torch.tensor([[1.0, 1, 301, 31], [257, 3, 319, 29]])]
    return batch.to("cuda")


@pytest.mark.parametrize("architecture", ["faster_rcnn", "retinanet", "fast_rcnn"])
def test_anchors_and_box_decoding_are_fp32_under_autocast(architecture, monkeypatch):
    from torchvision.models.detection._utils import BoxCoder

    dtypes, decode = set(), BoxCoder.decode_single

    def watched(coder, offsets, anchors):
        dtypes.update([offsets.dtype, anchors.dtype])
        return decode(coder, offsets, anchors)

    monkeypatch.setattr(BoxCoder, "decode_single", watched)
    model = build(architecture)
    if architecture == "faster_rcnn":
        model.rpn._post_nms_top_n = {"training": 8, "testing": 8}
    with torch.autocast("cuda", torch.bfloat16):
        assert model.losses(wide_batch(), None, None)["loss"].isfinite()
        model.fix_for_inference(torch.bfloat16)
        (found,) = model.infer(wide_batch())["detections"]
    assert dtypes == {torch.float32} and found["boxes"].dtype == torch.float32

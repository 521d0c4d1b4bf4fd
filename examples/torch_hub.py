"""The original's hub entries, here from this checkout. With `pretrained=True` they have COCO's weights."""

from pathlib import Path

import torch

checkout = str(Path(__file__).parents[1])
model = torch.hub.load(checkout, "detr_resnet50", source="local", num_classes=3, backbone_weights="none").eval()
print(model(torch.randn(1, 3, 96, 128))["pred_logits"].shape)
